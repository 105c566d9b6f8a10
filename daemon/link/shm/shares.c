#include "daemon/link/shm/shares.h"

#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "daemon/base/log.h"
#include "daemon/base/process.h"
#include "daemon/bulk/pinning.h"
#include "daemon/serve/server.h"
#include "proto/link/shm.h"

/* Over all sessions, so that buffers leave mappings for new sessions, and addresses for kvd. */
enum { MOST_MAPPINGS = 32768 };
#define MOST_MAPPED_BYTES (UINT64_C(1) << 45)

enum { LEAST_PAGE_SIZE = 4096 };
enum { LIVE = 1, USER = 2 };

static atomic_uint mappings;
static _Atomic uint64_t mapped_bytes;

struct mapping {
    struct shares *shares;
    struct job job;
    atomic_bool busy;  /* with the slow loop */
    atomic_uint state; /* LIVE, plus USER for each worker that is copying */
    uint32_t key;
    uint8_t request;
    int fd;
    size_t size;
    struct gpu_export exported;
    struct gpu_import import;
    struct region region;
    struct pinning *pinning; /* of host memory, where the store has a GPU */
};

struct shares {
    struct session *session;
    struct server *server;
    int socket;
    size_t charge;
    _Atomic(struct mapping *) mappings[SHM_MAX_SHARES];
};

struct shares *shares_open(struct session *session, int socket)
{
    if (!server_charge(session->server, sizeof(struct shares)))
        return NULL;
    struct shares *shares = calloc(1, sizeof *shares);
    if (!shares) {
        server_refund(session->server, sizeof *shares);
        return NULL;
    }
    shares->session = session;
    shares->server = session->server;
    shares->socket = socket;
    shares->charge = sizeof *shares;
    return shares;
}

static void unmap(struct mapping *mapping)
{
    pinning_close(mapping->pinning);
    mapping->pinning = NULL;
    if (mapping->region.gpu)
        gpu_import_close(&mapping->import);
    else
        region_unmap(&mapping->region);
    mapping->region = (struct region){.fd = -1};
    atomic_fetch_sub(&mappings, 1);
    atomic_fetch_sub(&mapped_bytes, mapping->size);
    server_return_mappings(mapping->shares->server, 1);
}

/* Only pages that the client has made: one that kvd made would count against kvd's cgroup. */
static void map_touched_pages(const struct region *region)
{
    size_t page_size = (size_t)sysconf(_SC_PAGESIZE);
    size_t pages = ROUND_UP(MIN(region->size, (size_t)SHM_TOUCHED_BYTES), page_size) / page_size;
    uint8_t resident[SHM_TOUCHED_BYTES / LEAST_PAGE_SIZE];
    size_t count = 0;

    if (mincore(pointer_to(region->address), pages * page_size, resident) != 0)
        return;
    while (count < pages && (resident[count] & 1))
        count++;
    madvise(pointer_to(region->address), count * page_size, MADV_POPULATE_WRITE);
}

static enum status map(struct mapping *mapping, struct error *err)
{
    struct server *server = mapping->shares->server;

    if (mapping->request == SHM_SHARE_HOST && mapping->fd == SHM_FD_LOST)
        return process_out_of_descriptors(err);
    enum status status = server_take_mappings(server, 1, err);
    if (status != STATUS_OK)
        return status;

    bool too_many = atomic_fetch_add(&mappings, 1) >= MOST_MAPPINGS;
    bool too_much =
        atomic_fetch_add(&mapped_bytes, mapping->size) + mapping->size > MOST_MAPPED_BYTES;
    if (too_many || too_much) {
        status = FAIL(err, STATUS_LIMIT,
                      "clients have shared %s; have them free buffers that they no longer use",
                      too_many ? "too many buffers" : "too much memory");
    } else if (mapping->request == SHM_SHARE_HOST) {
        status = region_map_shared(&mapping->region, mapping->fd, mapping->size, err);
        if (status == STATUS_OK)
            map_touched_pages(&mapping->region);
        if (status == STATUS_OK && server->device_memory.gpu)
            mapping->pinning = pinning_open(&mapping->region, &server->slow);
    } else {
        status = gpu_import(&mapping->exported, mapping->size, &mapping->import, err);
        if (status == STATUS_OK)
            mapping->region =
                (struct region){mapping->import.address, mapping->size, -1, mapping->import.gpu};
    }
    if (status == STATUS_OK)
        atomic_fetch_add(&mapping->state, LIVE);
    else
        unmap(mapping);
    return status;
}

static enum status withdraw(struct mapping *mapping, struct error *err)
{
    unsigned state = LIVE;

    if (!atomic_compare_exchange_strong(&mapping->state, &state, 0))
        return (state & LIVE) ? FAIL(err, STATUS_INVALID, "it took back a buffer that is in use")
                              : STATUS_OK;
    unmap(mapping);
    return STATUS_OK;
}

static void serve(struct job *job)
{
    struct mapping *mapping = CONTAINER_OF(job, struct mapping, job);
    struct shares *shares = mapping->shares;
    struct error err;
    enum status status =
        mapping->request == SHM_UNSHARE ? withdraw(mapping, &err) : map(mapping, &err);

    if (status != STATUS_OK)
        log_warning("cannot use a buffer of %s: %s", shares->session->peer, err.text);
    if (mapping->fd >= 0)
        close(mapping->fd);

    uint8_t buffer[8];
    struct encoder out = {.data = buffer, .capacity = sizeof buffer};
    encode_u8(&out, SHM_ANSWER);
    encode_u32(&out, mapping->key);
    encode_u8(&out, (uint8_t)status);
    atomic_store(&mapping->busy, false);
    if (shm_send(shares->socket, encoded(&out), -1, &err) != STATUS_OK)
        session_end_soon(shares->session);
    session_release(shares->session);
}

/* An entry lasts as long as the table, so that a worker may look at it at any time. */
static struct mapping *entry_for(struct shares *shares, uint32_t key)
{
    struct mapping *mapping = atomic_load(&shares->mappings[key]);

    if (mapping || !server_charge(shares->server, sizeof *mapping))
        return mapping;
    shares->charge += sizeof *mapping;
    mapping = calloc(1, sizeof *mapping);
    if (mapping) {
        mapping->shares = shares;
        mapping->job.run = serve;
        mapping->key = key;
        atomic_store(&shares->mappings[key], mapping);
    }
    return mapping;
}

static enum status prepare(struct shares *shares, struct bytes message, struct mapping **result,
                           struct error *err)
{
    struct decoder in = {.rest = message};
    uint8_t request = decode_u8(&in);
    uint32_t key = decode_u32(&in);
    uint64_t size = request == SHM_UNSHARE ? 1 : decode_u64(&in);
    struct gpu_export exported = {.offset = 0};

    if (request == SHM_SHARE_DEVICE)
        shm_decode_export(&in, &exported);
    if (in.failed || key >= SHM_MAX_SHARES || size == 0 || size > MOST_MAPPED_BYTES)
        return FAIL(err, STATUS_PROTOCOL, "a message about a buffer is malformed");

    struct mapping *mapping = entry_for(shares, key);
    if (!mapping)
        return FAIL(err, STATUS_LIMIT, "kvd's sessions.memory is used up; raise it");
    if (atomic_load(&mapping->busy) ||
        (request != SHM_UNSHARE && (atomic_load(&mapping->state) & LIVE)))
        return FAIL(err, STATUS_PROTOCOL, "buffer %u is shared already", key);
    mapping->request = request;
    if (request != SHM_UNSHARE) {
        mapping->size = size;
        mapping->exported = exported;
    }
    *result = mapping;
    return STATUS_OK;
}

enum status shares_take_message(struct shares *shares, struct bytes message, int fd,
                                struct error *err)
{
    struct mapping *mapping;
    enum status status = prepare(shares, message, &mapping, err);

    if (status != STATUS_OK) {
        if (fd >= 0)
            close(fd);
        return status;
    }
    /* It waits here for the slow loop, and clients could queue any number. */
    if (fd >= 0 && !process_may_keep_buffer(fd)) {
        close(fd);
        fd = SHM_FD_LOST;
    }
    mapping->fd = fd;
    atomic_store(&mapping->busy, true);
    session_retain(shares->session);
    loop_post(&shares->server->slow, &mapping->job);
    return STATUS_OK;
}

bool shares_borrow(struct shares *shares, const struct piece *piece, struct region *memory)
{
    struct mapping *mapping =
        piece->key < SHM_MAX_SHARES ? atomic_load(&shares->mappings[piece->key]) : NULL;
    if (!mapping)
        return false;

    const struct region *whole = &mapping->region;
    if (!(atomic_fetch_add(&mapping->state, USER) & LIVE) ||
        !region_holds(whole, whole->address + piece->address, piece->size)) {
        shares_give_back(shares, piece);
        return false;
    }
    *memory = (struct region){whole->address + piece->address, piece->size, -1, whole->gpu};
    return true;
}

void shares_give_back(struct shares *shares, const struct piece *piece)
{
    atomic_fetch_sub(&atomic_load(&shares->mappings[piece->key])->state, USER);
}

struct pinning *shares_pinning(struct shares *shares, const struct piece *piece)
{
    return atomic_load(&shares->mappings[piece->key])->pinning;
}

void shares_close(struct shares *shares)
{
    for (uint32_t key = 0; key < SHM_MAX_SHARES; key++) {
        struct mapping *mapping = atomic_load(&shares->mappings[key]);
        if (mapping && (atomic_load(&mapping->state) & LIVE))
            unmap(mapping);
        free(mapping);
    }
    server_refund(shares->server, shares->charge);
    free(shares);
}
