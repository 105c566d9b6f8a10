/*
 * For lanes that many clients share, such as a front's. There a wait would hold up other clients,
 * so the worker answers at once, and leaves the waiting to the front. An operation that cannot run
 * is deferred, and a reply that has seen unsettled changes follows a note with their mark.
 *
 * These extend the protocol, and exist only inside the daemon. link/local.c is their other end.
 */
#pragma once

#include "proto/wire/op.h"

/* These two have no reply. */
enum {
    OP_WATCH_MARK = 62, /* NUMBER is a mark from another lane, whose settling this one announces */
    OP_END_RUN = 63     /* after a deferred operation, all on keys are deferred, up to this one */
};

/* The fields of two replies that no operation gives. The note's number is the mark. */
enum { REPLY_DEFERRED = REPLY_HELD | REPLY_MOVED, REPLY_MARK_NOTE = REPLY_DEFERRED | REPLY_NUMBER };
