/*
 * The memory that servers may read and write directly: what a handle has allocated or registered.
 * The sessions of one thread share one set, and each keeps its own record of what it has shared.
 */
#pragma once

#include "client/lib/include/kvd.h"
#include "client/lib/link/link.h"

enum { BUFFERS_MOST = 1000, BUFFERS_MOST_GPUS = 64 };

struct buffers;
struct buffer;

/* An empty set, or NULL if there is no memory for it. */
struct buffers *buffers_open(void);

/* Comes after the sessions have closed, and takes NULL too. `forked` is as for a link's close(). */
void buffers_close(struct buffers *buffers, bool forked);

/* Adds new memory: on the GPU with the ordinal *device, or on the host if device is NULL. */
enum status buffers_allocate(struct buffers *buffers, const int *device, size_t size,
                             void **address, struct error *err);

/* Adds the caller's memory, which stays the caller's, or shares a buffer of another set. */
enum status buffers_register(struct buffers *buffers, void *address, size_t size,
                             struct error *err);

/* Gives up a buffer that is not lent, once every session has withdrawn it. */
void buffers_remove(struct buffers *buffers, struct buffer *buffer);

/* The buffer that holds all of a range, or NULL. */
struct buffer *buffers_find(const struct buffers *buffers, const void *data, size_t size);

/* The buffers in the order of their addresses, and NULL after the last. */
struct buffer *buffers_at(const struct buffers *buffers, uint32_t place);

const struct region *buffer_region(const struct buffer *buffer);

/* The memory that holds it, which may be more than the buffer, and may be other sets' too. */
struct exposed *buffer_backing(const struct buffer *buffer);

/* Below BUFFERS_MOST, and unique in the set. A later buffer may get a removed one's. */
uint32_t buffer_id(const struct buffer *buffer);

/* Points at the number of buffers on GPUs, so that the hot path can read that without a call. */
const uint32_t *buffers_on_devices(const struct buffers *buffers);

/* Why memory last failed an operation. Whoever fails one for that reason writes the cause here. */
struct error *buffers_error(struct buffers *buffers);

/* The GPU that holds an address, or NULL. Outside the buffers, only the driver can tell. */
enum status buffers_locate(struct buffers *buffers, const void *data, bool ask_driver,
                           struct gpu **gpu);

/* After a NIC has written to buffers: makes that visible on GPUs that do not order such writes. */
void buffers_flush_devices(const struct buffers *buffers);

/*
 * Loans. A session may end while a server on this host is in the middle of a copy. The buffer is
 * then lent, and the link stays open so that we can learn when the copy is over.
 */

/* Marks the buffer that holds a part as lent. buffers_keep_borrower() must follow. */
void buffers_lend(struct buffers *buffers, kvd_piece part);

/* Takes over the link of a session that has just lent buffers. If false, the caller closes it. */
bool buffers_keep_borrower(struct buffers *buffers, struct link *link);

/* Asks the borrowers to let go, and does not wait. Returns whether any buffer is still lent. */
bool buffers_call_in_loans(struct buffers *buffers);

bool buffer_is_lent(const struct buffer *buffer);
