#include "daemon/changes/change.h"

struct bytes change_decode(const uint8_t *change, struct item *item)
{
    unsigned type = change[CHANGE_AT_TYPE];
    const uint8_t *at = change + CHANGE_HEAD_SIZE;

    *item = (struct item){.size = load_u16(change + CHANGE_AT_VALUE_SIZE)};
    if (change_has_version(change_kind(change))) {
        item->version = load_u64(at);
        at += 8;
    }
    if (type & CHANGE_HAS_EXPIRY) {
        item->expires_at_ms = load_u64(at);
        at += 8;
    }
    if (type & CHANGE_HAS_FLAGS) {
        item->flags = load_u32(at);
        at += 4;
    }
    if (type & CHANGE_HAS_MARKS)
        item->marks = *at++;
    struct bytes key = bytes_of(at, load_u16(change + CHANGE_AT_KEY_SIZE));
    item->value = at + key.size;
    return key;
}
