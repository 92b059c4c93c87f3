// Where a place lies in memory.
#include <stdlib.h>

#include "common/alloc.h"
#include "worker/shell/engine.h"

struct list {
    struct portion *items;
    size_t count;
    bool merged;
};

static void add(struct list *list, struct portion portion) {
    struct portion *last = list->count > 0 ? &list->items[list->count - 1] : NULL;
    if (list->merged && last != NULL &&
        last->range.offset + last->range.bytes == portion.range.offset &&
        last->message_offset + last->range.bytes == portion.message_offset) {
        last->range.bytes += portion.range.bytes;
    } else if (portion.range.bytes > 0) {
        list->items[list->count++] = portion;
    }
}

static struct state_layout layout_of(const struct engine *engine, int32_t first, int32_t end) {
    return state_layout_of_layers(&engine->config, (struct layer_run){first, end - first});
}

static struct list list_portions(const struct engine *engine, const struct place *place,
                                 struct layer_run holder, struct layer_run message, bool merged) {
    struct layer_run common = layer_run_overlap(holder, message);
    struct state_layout held = state_layout_of_layers(&engine->config, holder);
    struct state_layout sent = state_layout_of_layers(&engine->config, message);
    struct state_layout both = state_layout_of_layers(&engine->config, common);
    struct state_layout held_before = layout_of(engine, holder.first, common.first);
    struct state_layout sent_before = layout_of(engine, message.first, common.first);

    int32_t pages = CEIL_DIV(place->tokens, PAGE_TOKENS);
    struct list list = {alloc_array(1 + pages + both.mla_layers, sizeof *list.items), 0, merged};
    uint64_t passed_bytes = 0;
    if (place->slot != NO_SLOT) {
        uint64_t offset = state_layout_slot_offset(&held, place->slot) + held_before.slot_bytes;
        add(&list, (struct portion){sent_before.slot_bytes, {offset, both.slot_bytes}});
        passed_bytes = sent.slot_bytes;
    }
    uint64_t pages_offset = state_layout_slot_offset(&held, engine->plan.sizes[place->tier].slots);
    for (int32_t page = place->first_page; page < pages; page++) {
        struct byte_range parts[MODEL_MAX_LAYERS];
        int32_t tokens = MIN(place->tokens - page * PAGE_TOKENS, PAGE_TOKENS);
        int32_t part_count = state_layout_page_ranges(&both, tokens, parts);
        uint64_t message_offset = passed_bytes + tokens * sent_before.token_bytes;
        for (int32_t i = 0; i < part_count; i++) {
            parts[i].offset += pages_offset + state_layout_page_offset(&held, place->pages[page]) +
                               held_before.page_bytes;
            add(&list, (struct portion){message_offset, parts[i]});
            message_offset += parts[i].bytes;
        }
        passed_bytes += tokens * sent.token_bytes;
    }
    return list;
}

struct portion *engine_portions(const struct engine *engine, const struct place *place,
                                struct layer_run holder, struct layer_run message, size_t *count) {
    struct list list = list_portions(engine, place, holder, message, true);
    *count = list.count;
    return list.items;
}

struct byte_range *engine_ranges(const struct engine *engine, const struct place *place,
                                 bool merged, size_t *count) {
    struct layer_run own = model_config_held_layers(&engine->config);
    struct list list = list_portions(engine, place, own, own, merged);
    struct byte_range *ranges = alloc_array(list.count, sizeof *ranges);
    for (size_t i = 0; i < list.count; i++) {
        ranges[i] = list.items[i].range;
    }
    free(list.items);
    *count = list.count;
    return ranges;
}
