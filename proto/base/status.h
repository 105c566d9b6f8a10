/*
 * The one status enum. Up to STATUS_PENDING its numbers equal kvd_status's, and all but that one
 * travel on the wire: never change one. Three statuses are not outcomes, and mean one thing each:
 *
 *   STATUS_PENDING    The work has started, and will end by itself. Do not start it again.
 *   STATUS_AGAIN      The work cannot be done yet, and nothing has changed. Call again later.
 *   STATUS_CANCELLED  The work was given up before its end, though no step of it failed.
 *
 * Whether a step did any work, or has more to do, is a bool and no status.
 */
#pragma once

/* clang-format off */
#define STATUSES(X) \
    X(OK,               0,  "success") \
    X(NOT_FOUND,        1,  "no such key") \
    X(EXISTS,           2,  "the key already exists") \
    X(VERSION_MISMATCH, 3,  "the key has another version") \
    X(BUFFER_TOO_SMALL, 4,  "the buffer is too small for the value") \
    X(FULL,             5,  "the store is full") \
    X(TOO_LARGE,        6,  "too large") \
    X(NOT_A_NUMBER,     7,  "the value is not a whole number") \
    X(OVERFLOW,         8,  "the sum does not fit in 64 signed bits") \
    X(INVALID,          9,  "invalid argument") \
    X(UNAVAILABLE,      10, "the node is unavailable") \
    X(TIMEOUT,          11, "timed out; the outcome of a write is unknown") \
    X(OUTCOME_UNKNOWN,  12, "the connection broke; the outcome is unknown") \
    X(DENIED,           13, "access denied") \
    X(LIMIT,            14, "a limit was reached") \
    X(NO_MEMORY,        15, "out of memory") \
    X(UNSUPPORTED,      16, "not supported") \
    X(PROTOCOL,         17, "protocol error") \
    X(STORAGE,          18, "the node cannot write to its disk") \
    X(WRONG_OWNER,      19, "the cluster's members disagree") \
    X(TRANSFER_FAILED,  20, "the transfer failed") \
    X(BUFFER_LENT,      21, "timed out, and the buffer is still lent") \
    X(SYSTEM,           22, "system error") \
    X(PENDING,          23, "not done yet")
/* clang-format on */

enum status {
#define AS_ENUM(name, number, text) STATUS_##name = (number),
    STATUSES(AS_ENUM)
#undef AS_ENUM
    /* These stay inside the process, and leave the next numbers free for kvd_status. */
    STATUS_AGAIN = 254,
    STATUS_CANCELLED = 255
};

/* A peer's status. Those that are unknown, or that only a client can judge, are its error. */
static inline enum status status_from_wire(unsigned number)
{
    return number < STATUS_PENDING && number != STATUS_BUFFER_LENT ? (enum status)number
                                                                   : STATUS_PROTOCOL;
}

const char *status_text(enum status status);
