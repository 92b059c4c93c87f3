#include "worker/model/sizing.h"

#include "common/arith.h"

enum {
    LEAST_SLOTS = 2,  // A snapshot, and the sequence that starts from it.
    SPARE_SLOTS = 16, // For the cache, beside two for each lane.
    MOST_HOST_SLOTS = 1024,
    HOST_SLOT_SHARE = 4,   // Slots get at most a quarter of host memory: it is for long contexts.
    HOST_MEMORY_SHARE = 8, // A host may have a worker for each of several GPUs.
    AMPLE_PAGES = 1024,
    MOST_PAGES = 1 << 22,
};

// Enough for the published model's longest context.
static const uint64_t AMPLE_HOST_BYTES = UINT64_C(12) << 30;

static uint64_t count_of(uint64_t bytes, uint64_t item_bytes, uint64_t most) {
    return item_bytes == 0 ? most : MIN(bytes / item_bytes, most);
}

// A fork copies the last page of its snapshot.
static int32_t context_pages(int32_t context_tokens) {
    return CEIL_DIV(context_tokens, PAGE_TOKENS) + 1;
}

static int32_t ample_slots(int32_t lanes) {
    return 2 * lanes + SPARE_SLOTS;
}

// With no MLA layer pages cost nothing, and there are enough that they never run out.
static int32_t pages_in(const struct state_layout *layout, uint64_t bytes, int32_t slots,
                        int32_t context_tokens) {
    uint64_t unlimited = MIN((uint64_t)slots * context_pages(context_tokens), MOST_PAGES);
    return (int32_t)count_of(bytes - slots * layout->slot_bytes, layout->page_bytes,
                             layout->page_bytes == 0 ? unlimited : MOST_PAGES);
}

uint64_t sizing_bytes(const struct state_layout *layout, struct tier_size size) {
    return size.slots * layout->slot_bytes + size.pages * layout->page_bytes;
}

uint64_t sizing_ample_bytes(const struct state_layout *layout, struct capacity wanted) {
    int32_t pages = MAX(2 * context_pages(wanted.context_tokens), AMPLE_PAGES);
    return sizing_bytes(layout, (struct tier_size){ample_slots(wanted.lanes), pages});
}

enum status sizing_device(const struct state_layout *layout, uint64_t bytes, bool context_fixed,
                          struct capacity *capacity, struct error *error) {
    int32_t context_tokens = capacity->context_tokens;
    uint64_t slots = count_of(bytes / 2, layout->slot_bytes, ample_slots(capacity->lanes));
    slots = MAX(slots, LEAST_SLOTS);
    int32_t least_tokens = context_fixed ? context_tokens : MIN(context_tokens, PAGE_TOKENS);
    uint64_t least_bytes =
        sizing_bytes(layout, (struct tier_size){LEAST_SLOTS, context_pages(least_tokens)});
    if (bytes < least_bytes) {
        return error_set(error, STATUS_RESOURCE_EXHAUSTED,
                         "a sequence of %d tokens needs %.1f MB of cache memory, and there is %.1f "
                         "MB; raise --gpu-memory-utilization or --cache-bytes%s",
                         least_tokens, (double)least_bytes / 1e6, (double)bytes / 1e6,
                         context_fixed ? ", or lower --max-model-len" : "");
    }
    // The context comes before more slots, but where it may be cut it leaves them a few.
    uint64_t fewest = context_fixed ? LEAST_SLOTS : MIN(slots, SPARE_SLOTS);
    uint64_t context_bytes = MIN(context_pages(context_tokens) * layout->page_bytes, bytes);
    slots = MAX(count_of(bytes - context_bytes, layout->slot_bytes, slots), fewest);
    slots = LEAST_SLOTS + count_of(bytes - least_bytes, layout->slot_bytes, slots - LEAST_SLOTS);
    int32_t pages = pages_in(layout, bytes, (int32_t)slots, context_tokens);
    *capacity = (struct capacity){
        .size = {(int32_t)slots, pages},
        .lanes = MIN(capacity->lanes, (int32_t)slots - 1),
        .context_tokens = (int32_t)MIN(context_tokens, (int64_t)(pages - 1) * PAGE_TOKENS),
    };
    return STATUS_OK;
}

struct tier_size sizing_host(const struct state_layout *layout, uint64_t bytes,
                             int32_t context_tokens) {
    if (bytes < sizing_bytes(layout, (struct tier_size){1, 1})) {
        return (struct tier_size){0};
    }
    uint64_t slot_bytes = layout->page_bytes == 0 ? bytes : bytes / HOST_SLOT_SHARE;
    int32_t slots = MAX((int32_t)count_of(slot_bytes, layout->slot_bytes, MOST_HOST_SLOTS), 1);
    return (struct tier_size){slots, pages_in(layout, bytes, slots, context_tokens)};
}

uint64_t sizing_host_default_bytes(uint64_t host_memory_bytes) {
    return MIN(host_memory_bytes / HOST_MEMORY_SHARE, AMPLE_HOST_BYTES);
}
