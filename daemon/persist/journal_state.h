/* What a journal holds, for the code that makes one. */
#pragma once

#include "daemon/persist/compaction.h"
#include "daemon/persist/journal.h"

/* Set channel in it and in compaction, and compaction's slack; the rest starts at zero. */
struct journal {
    _Alignas(CACHE_LINE) struct journal_channel *channel;
    uint64_t open_until; /* a change that takes head no further needs no other check */
    uint64_t reserved;   /* bytes of the file */

    uint64_t shown_head;
    uint64_t woken_bytes;
    uint64_t woken_pins;
    uint64_t now_ns;

    /* Changes wait to be asked for, and then for the sync. One request is out at a time. */
    bool waiting;
    bool asked;
    uint64_t waiting_since_ns;
    uint64_t asked_since_ns; /* when the oldest of those asked for was made */
    uint64_t asked_head;

    struct compaction compaction;
};
