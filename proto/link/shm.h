/*
 * The shared-memory link, for both ends: its own control messages, which travel on the Unix
 * socket with the others, and where the rings lie in the session's one memfd.
 */
#pragma once

#include "proto/base/codec.h"
#include "proto/link/rings.h"
#include "proto/memory/gpu.h"
#include "proto/wire/control.h"

enum shm_type {
    SHM_RINGS = CONTROL_FIRST_SHM, /* asked for bare; answered with the memfd */
    SHM_WAKE,                      /* to the server, with a u8 worker; to the client, bare */
    SHM_SHARE_HOST,                /* u32 key, u64 size, and the memfd */
    SHM_SHARE_DEVICE,              /* u32 key, u64 size, and a struct gpu_export */
    SHM_UNSHARE,                   /* u32 key */
    SHM_ANSWER                     /* to each of the last three: u32 key, u8 status */
};

enum {
    SHM_MAX_SHARES = 1024, /* a share's key is below this, and its addresses count from 0 */
    /* A client touches this much of a buffer before it shares it, to spare the workers faults. */
    SHM_TOUCHED_BYTES = 64 << 20,
    SHM_SIGNALS_SIZE = 4096,
    SHM_LANE_SIZE = SHM_SIGNALS_SIZE + WIRE_MAX_REQUEST_RING + WIRE_MAX_REPLY_RING
};

/* Points rings, whose shapes are set, at a worker's part of the mapping. */
void shm_place_rings(uint8_t *mapping, uint32_t worker, struct rings *rings);

void shm_encode_export(struct encoder *out, const struct gpu_export *exported);
void shm_decode_export(struct decoder *in, struct gpu_export *exported);

/* Sends a message, with a descriptor unless that is -1. STATUS_AGAIN if the socket is full. */
enum status shm_send(int socket, struct bytes message, int fd, struct error *err);

enum { SHM_FD_LOST = -2 }; /* one was sent, and this process had no number free for it */

/*
 * Receives a message, or returns STATUS_AGAIN. On STATUS_OK the caller closes *fd, unless that is
 * negative.
 */
enum status shm_receive(int socket, uint8_t buffer[WIRE_MAX_CONTROL], struct bytes *message,
                        int *fd, struct error *err);
