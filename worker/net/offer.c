#include "worker/net/offer.h"

#include <assert.h>
#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

#include "common/alloc.h"
#include "common/arith.h"

enum {
    OFFER_VERSION = 1,
    MAX_SEGMENTS = 2 * NET_MAX_RANGES,
};

// Small enough that NET_MAX_RANGES whole regions add up within 64 bits.
#define MAX_REGION_BYTES (UINT64_C(1) << 43)

// Followed by the address, each region's key, and the spans.
struct header {
    uint64_t checksum; // Of all that follows it.
    uint64_t version;
    uint64_t id;
    uint64_t flags;
    uint64_t address_bytes;
    uint64_t span_count;
    struct {
        uint64_t base;
        uint64_t bytes;
        uint64_t key_bytes;
    } regions[REGION_COUNT];
};

bool span_fits(const struct span *span, const struct identity *owner) {
    if (span->pool >= NET_MAX_POOLS) {
        return false;
    }
    uint64_t pool_bytes = owner->regions[span->pool].bytes;
    return span->offset <= pool_bytes && span->bytes <= pool_bytes - span->offset;
}

static struct span span_of(const struct net_range *range) {
    return (struct span){(uint64_t)range->pool, range->offset, range->bytes};
}

static bool span_follows(const struct span *first, const struct span *second) {
    return first->pool == second->pool && first->offset + first->bytes == second->offset;
}

static struct span span_at(const struct offer *offer, size_t index) {
    struct span span;
    memcpy(&span, offer->spans + index * sizeof(span), sizeof(span));
    return span;
}

static uint64_t checksum_of(const uint8_t *data, size_t bytes) {
    return XXH3_64bits(data + sizeof(uint64_t), bytes - sizeof(uint64_t));
}

static uint8_t *put(uint8_t *cursor, struct blob blob) {
    return blob.bytes > 0 ? mempcpy(cursor, blob.data, blob.bytes) : cursor;
}

static size_t join_ranges(const struct identity *source, const struct net_range *ranges,
                          size_t range_count, struct span *spans) {
    size_t count = 0;
    for (size_t i = 0; i < range_count; i++) {
        struct span span = span_of(&ranges[i]);
        assert(span_fits(&span, source));
        if (count > 0 && span_follows(&spans[count - 1], &span)) {
            spans[count - 1].bytes += span.bytes;
        } else if (span.bytes > 0) {
            spans[count++] = span;
        }
    }
    return count;
}

uint8_t *offer_encode(const struct identity *source, const struct net_range *ranges,
                      size_t range_count, size_t *offer_bytes) {
    struct span *spans = alloc_array(range_count + 1, sizeof(*spans));
    struct header header = {
        .version = OFFER_VERSION,
        .id = source->id,
        .flags = source->flags,
        .address_bytes = source->address.bytes,
        .span_count = join_ranges(source, ranges, range_count, spans),
    };
    size_t bytes = sizeof(header) + header.address_bytes + header.span_count * sizeof(*spans);
    for (int i = 0; i < REGION_COUNT; i++) {
        header.regions[i].base = source->regions[i].base;
        header.regions[i].bytes = source->regions[i].bytes;
        header.regions[i].key_bytes = source->regions[i].key.bytes;
        bytes += source->regions[i].key.bytes;
    }

    uint8_t *data = alloc_array(bytes, 1);
    uint8_t *cursor = put(data, (struct blob){&header, sizeof(header)});
    cursor = put(cursor, source->address);
    for (int i = 0; i < REGION_COUNT; i++) {
        cursor = put(cursor, source->regions[i].key);
    }
    put(cursor, (struct blob){spans, header.span_count * sizeof(*spans)});
    free(spans);

    uint64_t checksum = checksum_of(data, bytes);
    memcpy(data, &checksum, sizeof(checksum));
    *offer_bytes = bytes;
    return data;
}

static bool take(struct blob *rest, uint64_t bytes, struct blob *taken) {
    if (bytes > rest->bytes) {
        return false;
    }
    *taken = (struct blob){rest->data, bytes};
    *rest = (struct blob){(const uint8_t *)rest->data + bytes, rest->bytes - bytes};
    return true;
}

static bool parse_identity(const struct header *header, struct blob *rest,
                           struct identity *source) {
    *source = (struct identity){.id = header->id, .flags = header->flags};
    if (header->address_bytes == 0 || !take(rest, header->address_bytes, &source->address)) {
        return false;
    }
    for (int i = 0; i < REGION_COUNT; i++) {
        struct offer_region *region = &source->regions[i];
        region->base = header->regions[i].base;
        region->bytes = header->regions[i].bytes;
        if (region->bytes > MAX_REGION_BYTES || region->base > UINT64_MAX - region->bytes ||
            !take(rest, header->regions[i].key_bytes, &region->key)) {
            return false;
        }
        bool needs_key =
            i == REGION_STAGING || (region->bytes > 0 && (source->flags & OFFER_DIRECT));
        if (needs_key != (region->key.bytes > 0)) {
            return false;
        }
    }
    return true;
}

enum status offer_parse(const uint8_t *data, size_t bytes, struct offer *offer,
                        struct error *error) {
    struct header header;
    if (bytes < sizeof(header)) {
        return error_set(error, STATUS_INVALID_ARGUMENT, "the peer's offer is cut short");
    }
    memcpy(&header, data, sizeof(header));
    if (header.checksum != checksum_of(data, bytes)) {
        return error_set(error, STATUS_INVALID_ARGUMENT, "the peer's offer is damaged");
    }
    if (header.version != OFFER_VERSION) {
        return error_set(error, STATUS_INVALID_ARGUMENT,
                         "the peer runs another version of deltad; use one on all workers");
    }
    struct blob rest = {data + sizeof(header), bytes - sizeof(header)};
    if (!parse_identity(&header, &rest, &offer->source) || header.span_count > NET_MAX_RANGES ||
        rest.bytes != header.span_count * sizeof(struct span)) {
        return error_set(error, STATUS_INVALID_ARGUMENT, "the peer's offer is malformed");
    }
    offer->span_count = header.span_count;
    offer->spans = rest.data;
    for (size_t i = 0; i < offer->span_count; i++) {
        struct span span = span_at(offer, i);
        if (span.bytes == 0 || !span_fits(&span, &offer->source)) {
            return error_set(error, STATUS_INVALID_ARGUMENT,
                             "range %zu of the peer's offer is outside its pools", i);
        }
    }
    return STATUS_OK;
}

struct matching {
    const struct offer *offer;
    uint64_t *starts; // Each span's offset in the message, and then the message's length.
    struct segment *segments;
    size_t count;
    size_t capacity;
};

static size_t find_span(const struct matching *matching, uint64_t message_offset) {
    size_t low = 0;
    size_t high = matching->offer->span_count;
    while (high - low > 1) {
        size_t middle = low + (high - low) / 2;
        if (matching->starts[middle] <= message_offset) {
            low = middle;
        } else {
            high = middle;
        }
    }
    return low;
}

static void add_segment(struct matching *matching, struct segment segment) {
    if (matching->count > 0) {
        struct segment *last = &matching->segments[matching->count - 1];
        if (span_follows(&last->from, &segment.from) && last->to_pool == segment.to_pool &&
            last->to_offset + last->from.bytes == segment.to_offset) {
            last->from.bytes += segment.from.bytes;
            return;
        }
    }
    matching->segments = alloc_reserve(matching->segments, &matching->capacity, matching->count + 1,
                                       sizeof(segment));
    matching->segments[matching->count++] = segment;
}

static void match_piece(struct matching *matching, const struct net_piece *piece) {
    size_t index = find_span(matching, piece->message_offset);
    for (uint64_t done = 0; done < piece->to.bytes; index++) {
        struct span from = span_at(matching->offer, index);
        uint64_t skipped = piece->message_offset + done - matching->starts[index];
        from.offset += skipped;
        from.bytes = MIN(from.bytes - skipped, piece->to.bytes - done);
        add_segment(matching, (struct segment){from, piece->to.pool, piece->to.offset + done});
        done += from.bytes;
    }
}

static enum status match_pieces(struct matching *matching, const struct identity *receiver,
                                const struct net_piece *pieces, size_t piece_count,
                                struct error *error) {
    uint64_t message_bytes = matching->starts[matching->offer->span_count];
    for (size_t i = 0; i < piece_count; i++) {
        struct span to = span_of(&pieces[i].to);
        if (!span_fits(&to, receiver)) {
            return error_set(error, STATUS_INVALID_ARGUMENT,
                             "piece %zu of a pull is outside this worker's pools", i);
        }
        if (pieces[i].message_offset > message_bytes ||
            to.bytes > message_bytes - pieces[i].message_offset) {
            return error_set(error, STATUS_INVALID_ARGUMENT,
                             "piece %zu of a pull is past the end of the peer's offer", i);
        }
        match_piece(matching, &pieces[i]);
        if (matching->count > MAX_SEGMENTS) {
            return error_set(error, STATUS_INVALID_ARGUMENT, "a pull has more than %d parts",
                             MAX_SEGMENTS);
        }
    }
    return STATUS_OK;
}

enum status offer_match(const struct offer *offer, const struct identity *receiver,
                        const struct net_piece *pieces, size_t piece_count,
                        struct segment **segments, size_t *segment_count, struct error *error) {
    struct matching matching = {
        .offer = offer,
        .starts = alloc_array(offer->span_count + 1, sizeof(uint64_t)),
    };
    for (size_t i = 0; i < offer->span_count; i++) {
        matching.starts[i + 1] = matching.starts[i] + span_at(offer, i).bytes;
    }
    enum status status = match_pieces(&matching, receiver, pieces, piece_count, error);
    free(matching.starts);
    if (status != STATUS_OK) {
        free(matching.segments);
        return status;
    }
    *segments = matching.segments;
    *segment_count = matching.count;
    return STATUS_OK;
}
