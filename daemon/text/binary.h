// Between spans and protobuf-c's `bytes` fields, which carry users' text. Both borrow.
#pragma once

#include <protobuf-c/protobuf-c.h>

#include "daemon/text/buffer.h"

static inline struct text_span span_of(ProtobufCBinaryData data) {
    return (struct text_span){data.len > 0 ? (const char *)data.data : "", data.len};
}

static inline ProtobufCBinaryData binary_of(struct text_span text) {
    return (ProtobufCBinaryData){text.bytes, (uint8_t *)text.data};
}
