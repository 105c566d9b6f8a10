/* The waiting that dialling needs. Nothing waits once a link has started. */
#pragma once

#include "client/lib/link/link.h"

/* The same dial with a share of the time that is left, so that later attempts get their turn. */
struct dial dial_part(const struct dial *dial, uint32_t attempts_left);

/* What to do when nothing listens at the address: this advice, unless the address is right. */
const char *dial_remedy(const struct dial *dial, const char *advice);

/* Records that a dial's deadline has passed, and returns STATUS_UNAVAILABLE. */
enum status dial_timed_out(struct error *err);

/* Starts a detached thread, which takes none of the program's signals, for a step that blocks. */
enum status dial_start_thread(void *(*run)(void *argument), void *argument, struct error *err);

/* Waits for poll() events on fd. Fails with STATUS_UNAVAILABLE at the deadline or a cancel. */
enum status dial_wait(const struct dial *dial, int fd, short events, struct error *err);

/* The same for a link, after link_take_control() has found nothing. */
enum status dial_wait_for_link(const struct dial *dial, const struct link *link, struct error *err);

/*
 * The link's next control message, or STATUS_AGAIN, after which its descriptor turns readable when
 * one comes. A refusal comes back as the error that it carries.
 */
enum status link_take_control(struct link *link, struct bytes *message, struct error *err);
