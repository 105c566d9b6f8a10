/*
 * libkvd: the client library of kvd.
 *
 * Threads: a handle belongs to one thread at a time. Handles can share buffers, and nothing else.
 * Fork: a child may only kvd_close() a handle that it inherited, which leaves the parent's whole.
 * Errors: the library never exits, aborts or prints. kvd_last_error() gives cause and remedy.
 * Time: an operation fails once its node has made no progress for the handle's timeout.
 * Growth: a structure that starts with `size` may gain fields; zero it, and set `size` to its
 * sizeof. An option that is set, but newer than the library, gives KVD_UNSUPPORTED, and a result
 * that is newer is left as it was. Where the library passes such a structure to a function of the
 * caller's, `size` is the library's, and no field beyond it may be read. Enums may gain values.
 */
#ifndef KVD_H
#define KVD_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define KVD_API __attribute__((visibility("default")))

#define KVD_MAX_KEY_SIZE 512
#define KVD_MAX_VALUE_SIZE ((size_t)1 << 30)
#define KVD_MAX_PIECES 512
#define KVD_MAX_LEASE_MS 30000 /* a lookup that asks for more gets this */
#define KVD_DEFAULT_PORT 7611
#define KVD_DEFAULT_TIMEOUT_MS 10000

/* Unless its comment says otherwise, an operation that fails has changed nothing. */
typedef enum kvd_status {
    KVD_OK = 0,
    KVD_NOT_FOUND = 1,
    KVD_EXISTS = 2,           /* KVD_IF_ABSENT, and the key is there */
    KVD_VERSION_MISMATCH = 3, /* KVD_IF_VERSION, and the key has another */
    KVD_BUFFER_TOO_SMALL = 4,
    KVD_FULL = 5,      /* the store's memory is used up */
    KVD_TOO_LARGE = 6, /* a key, value or list is above its limit */
    KVD_NOT_A_NUMBER = 7,
    KVD_OVERFLOW = 8,
    KVD_INVALID = 9,          /* a wrong argument or address */
    KVD_UNAVAILABLE = 10,     /* the key's node cannot be reached */
    KVD_TIMEOUT = 11,         /* the node fell silent; a write may have taken effect */
    KVD_OUTCOME_UNKNOWN = 12, /* the connection broke; the write may have taken effect */
    KVD_DENIED = 13, /* a wrong secret, a user's rule, or a socket that is not ours to use */
    KVD_LIMIT = 14,  /* a bound on sessions, sampling or locked memory was reached */
    KVD_NO_MEMORY = 15,
    KVD_UNSUPPORTED = 16,     /* no such device or feature at one end */
    KVD_PROTOCOL = 17,        /* the peer is not a kvd that we can talk to */
    KVD_STORAGE = 18,         /* the node's disk is full */
    KVD_WRONG_OWNER = 19,     /* the cluster's members disagree on who they are */
    KVD_TRANSFER_FAILED = 20, /* a large value could not be moved */
    KVD_BUFFER_LENT = 21,     /* as KVD_TIMEOUT, and see kvd_buffer_wait() */
    KVD_SYSTEM = 22,          /* the operating system or a driver refused */
    KVD_PENDING = 23          /* the status of a kvd_op that has not completed */
} kvd_status;

typedef struct kvd_client kvd_client;

/* A short, static description of a status. */
KVD_API const char *kvd_strerror(kvd_status status);

/* Cause and remedy for this thread's last failed call. Valid until its next call. */
KVD_API const char *kvd_last_error(void);

/* The library's version, such as "1.0.0". */
KVD_API const char *kvd_version(void);

/* ---- Connecting ---- */

/* A field left at zero takes its default. */
typedef struct kvd_options {
    size_t size;
    uint64_t timeout_ms;     /* KVD_DEFAULT_TIMEOUT_MS */
    const char *secret_file; /* $KVD_SECRET_FILE; read again if a node later refuses the secret */
    const void *secret;      /* the secret itself, in place of a file */
    size_t secret_size;
    const char *rdma_device; /* $KVD_RDMA_DEVICE: a name, or several with commas between them */
    const char *user;        /* $KVD_USER: whose secret it is. "" is the administrator */
} kvd_options;

/*
 * address is a socket's path, rdma://HOST[:PORT], tcp://HOST[:PORT], tls://HOST[:PORT], HOST[:PORT]
 * or registry://HOST[:PORT]/CLUSTER. Hosts may be a list, as in tcp://a,b:7612,c, of which any that
 * answers will do. NULL means $KVD_SERVER, else the user's own kvd, else the service.
 *
 * The handle reconnects by itself when a node comes back. In a managed cluster it follows the map,
 * and within its timeout repeats reads, and writes that are known to have changed nothing. A read
 * that the handle's own later operation may have overtaken is not repeated, but KVD_UNAVAILABLE.
 */
KVD_API kvd_status kvd_connect(const char *address, const kvd_options *options,
                               kvd_client **client);

/*
 * Abandons the operations that kvd_poll() has not handed back, which must still be there. Frees
 * what KVD_ALLOCATE gave them, and the handle's buffers. NULL is allowed.
 */
KVD_API void kvd_close(kvd_client *client);

/* "shm", "rdma", "tcp" or "tls": the link of the node that answered first. */
KVD_API const char *kvd_transport(const kvd_client *client);

/* ---- Blocking calls ---- */

enum {
    KVD_IF_ABSENT = 1 << 0,   /* put */
    KVD_IF_PRESENT = 1 << 1,  /* put */
    KVD_IF_VERSION = 1 << 2,  /* put, delete, touch */
    KVD_KEEP_EXPIRY = 1 << 3, /* put: keep the old value's expiry time */
    KVD_RANGE = 1 << 4,       /* get: from `offset`, as much as the buffer holds */
    KVD_ALLOCATE = 1 << 5,    /* get: the library allocates `value`; pass it to kvd_free() */
    KVD_DETAILS = 1 << 6      /* get: also fill in expires_at_ms and user_flags */
};

typedef struct kvd_put_options {
    size_t size;
    uint32_t flags;         /* KVD_IF_... and KVD_KEEP_EXPIRY */
    uint32_t user_flags;    /* stored with the value; memcached's client flags */
    uint64_t ttl_ms;        /* 0: no expiry */
    uint64_t expires_at_ms; /* Unix time, in place of ttl_ms */
    uint64_t if_version;
    uint64_t *version; /* if not NULL, receives the new version */
} kvd_put_options;

typedef struct kvd_info {
    size_t size;
    size_t value_size;
    uint64_t version;       /* opaque; never repeats for its key */
    uint64_t expires_at_ms; /* Unix time, or 0 for never */
    uint32_t user_flags;
    uint32_t reserved;
} kvd_info;

/* One part of a scattered value. */
typedef struct kvd_piece {
    void *data;
    size_t size;
} kvd_piece;

KVD_API kvd_status kvd_put(kvd_client *client, const void *key, size_t key_size, const void *value,
                           size_t value_size, const kvd_put_options *options);

/* On KVD_OK and KVD_BUFFER_TOO_SMALL, *value_size is the value's size. */
KVD_API kvd_status kvd_get(kvd_client *client, const void *key, size_t key_size, void *buffer,
                           size_t capacity, size_t *value_size);

/* Allocates *value, which goes to kvd_free(). info may be NULL. */
KVD_API kvd_status kvd_get_alloc(kvd_client *client, const void *key, size_t key_size, void **value,
                                 size_t *value_size, kvd_info *info);

/* Reads up to capacity bytes from offset. *copied is less where the value ends first. */
KVD_API kvd_status kvd_get_range(kvd_client *client, const void *key, size_t key_size,
                                 size_t offset, void *buffer, size_t capacity, size_t *copied);

/* As kvd_put() and kvd_get(), with the value laid over up to KVD_MAX_PIECES pieces. */
KVD_API kvd_status kvd_putv(kvd_client *client, const void *key, size_t key_size,
                            const kvd_piece *pieces, size_t count, const kvd_put_options *options);
KVD_API kvd_status kvd_getv(kvd_client *client, const void *key, size_t key_size,
                            const kvd_piece *pieces, size_t count, size_t *value_size);

KVD_API kvd_status kvd_delete(kvd_client *client, const void *key, size_t key_size);

/* KVD_OK or KVD_NOT_FOUND. */
KVD_API kvd_status kvd_exists(kvd_client *client, const void *key, size_t key_size);

/* The value's size, version and expiry time, without the value. */
KVD_API kvd_status kvd_stat(kvd_client *client, const void *key, size_t key_size, kvd_info *info);

/* Sets the time to live, or removes it if 0. The version stays. */
KVD_API kvd_status kvd_touch(kvd_client *client, const void *key, size_t key_size, uint64_t ttl_ms);

/* Adds to a signed decimal number; a missing key starts at 0. result may be NULL. */
KVD_API kvd_status kvd_incr(kvd_client *client, const void *key, size_t key_size, int64_t by,
                            int64_t *result);

KVD_API void kvd_free(void *value);

/* ---- Batches and asynchronous calls ---- */

typedef enum kvd_op_type {
    KVD_GET = 1,
    KVD_PUT = 2,
    KVD_DELETE = 3,
    KVD_EXISTS_OP = 4,
    KVD_STAT = 5,
    KVD_TOUCH = 6,
    KVD_INCR = 7,
    KVD_LOOKUP = 8 /* as KVD_STAT, but a cache counts it as a use; ttl_ms asks for a lease */
} kvd_op_type;

/*
 * One operation. The caller owns it, zeroes it before its first use, and may use it again once
 * it is handed back. Until then the library borrows it and all that it points to.
 * A field that is both in and out keeps its result, so set it again before the next use.
 * One handle's operations on one key take effect in the order given.
 */
typedef struct kvd_op {
    uint16_t type;  /* a kvd_op_type */
    uint16_t flags; /* KVD_IF_ABSENT and the others */
    int32_t status; /* out: a kvd_status */
    const void *key;
    size_t key_size;
    void *value;       /* put: only read. get: the buffer, or out with KVD_ALLOCATE */
    size_t size;       /* put: the value's size. get: the buffer's capacity */
    size_t value_size; /* out, get and stat: the size of the whole value */
    uint64_t version;  /* out: get, put, stat and incr */
    void *internal;    /* the library's */

    void *context;           /* the caller's; never touched */
    const kvd_piece *pieces; /* if not NULL, stands for value and size */
    uint32_t piece_count;
    uint32_t user_flags;    /* in: put. out: stat, and get with KVD_DETAILS */
    uint64_t ttl_ms;        /* put, touch, incr of a missing key: 0 for no expiry. lookup: lease */
    uint64_t expires_at_ms; /* in: Unix time in place of ttl_ms. out: as user_flags */
    uint64_t if_version;
    int64_t number;       /* incr. in: what to add. out: the sum */
    size_t offset;        /* get with KVD_RANGE */
    uint64_t reserved[2]; /* the library's */
} kvd_op;

/*
 * Runs all the operations, on all their nodes at once, and waits for them. Each has its own
 * status. Returns KVD_OK, or the first status that is neither a miss nor a failed condition.
 */
KVD_API kvd_status kvd_batch(kvd_client *client, kvd_op *ops, size_t count);

typedef struct kvd_key {
    const void *data;
    size_t size;
} kvd_key;

/* How many of the keys exist, counted from the first up to the first that does not. */
KVD_API kvd_status kvd_count_prefix(kvd_client *client, const kvd_key *keys, size_t count,
                                    size_t *present);

/*
 * The same, for a caller to whom a key that cannot be reached is as good as missing: the count
 * also stops, and the call succeeds, at a key that is KVD_UNAVAILABLE or KVD_TIMEOUT. Unless it is
 * NULL, *stopped_by is that key's status, or KVD_OK if all the keys exist.
 */
KVD_API kvd_status kvd_count_available(kvd_client *client, const kvd_key *keys, size_t count,
                                       size_t *present, kvd_status *stopped_by);

/*
 * As kvd_count_available(), but a cache counts each key that it finds as used. Unless lease_ms is
 * 0, eviction also spares the counted keys for that long, as far as the node's bounds on leases
 * allow. That takes a second round trip. A get that follows can still miss, so be ready for it.
 */
KVD_API kvd_status kvd_lookup_prefix(kvd_client *client, const kvd_key *keys, size_t count,
                                     uint64_t lease_ms, size_t *present, kvd_status *stopped_by);

/*
 * Starts operations, and never waits. Each comes back from kvd_poll() exactly once, a wrong one
 * too. They leave when their frame is full, at kvd_flush(), or in kvd_poll(). While that has
 * completions to hand back and most operations have left, it may let the others wait for company.
 */
KVD_API void kvd_submit(kvd_client *client, kvd_op *const *ops, size_t count);

KVD_API void kvd_flush(kvd_client *client);

/*
 * Hands back up to capacity completed operations, and returns their number. With none ready it
 * waits up to wait_ms: 0 does not wait, and -1 waits for as long as any is pending.
 */
KVD_API size_t kvd_poll(kvd_client *client, kvd_op **done, size_t capacity, int wait_ms);

/* The number of operations submitted and not yet handed back. */
KVD_API size_t kvd_pending(const kvd_client *client);

/*
 * For event loops: a descriptor that lasts as long as the handle. Call kvd_poll() until it
 * returns 0, then kvd_arm(). If that returns 1, the descriptor becomes readable when kvd_poll()
 * next has work, timeouts included. If it returns 0, work came meanwhile: poll again.
 * Poll and arm again after any other call that starts an operation.
 */
KVD_API int kvd_fd(const kvd_client *client);
KVD_API int kvd_arm(kvd_client *client);

/* Cause and remedy for an operation that just failed. Valid until the handle's next call. */
KVD_API const char *kvd_op_error(kvd_client *client, const kvd_op *op);

/* ---- Buffers ---- */

/*
 * Every call takes any memory, a GPU's too. Large values move without a copy in the library when
 * all their pieces lie in the handle's buffers; other memory goes through staging.
 * A kvd_op whose size is 4096 bytes or less needs KVD_DEVICE_MEMORY for GPU memory outside the
 * buffers, since asking the driver about each pointer would cost more than the operation.
 */
enum { KVD_DEVICE_MEMORY = 1 << 7 /* get, put: the value may lie in unregistered GPU memory */ };

/*
 * These three register the memory at once with the NICs that the handle uses, so they can be slow.
 * The first gives host memory that every link can reach directly.
 */
KVD_API kvd_status kvd_buffer_alloc(kvd_client *client, size_t size, void **buffer);

/* Memory on the GPU with this ordinal. */
KVD_API kvd_status kvd_buffer_alloc_gpu(kvd_client *client, int device, size_t size, void **buffer);

/*
 * Registers the caller's host or GPU memory, which must stay mapped until it is released.
 * Shared memory cannot reach registered host memory, and stages it.
 *
 * This is also how handles share a buffer, from any threads. Give it any part of one that another
 * handle has allocated, or exactly the range that another has registered. The memory is then
 * registered with each NIC only once, and lasts until every handle has released it.
 */
KVD_API kvd_status kvd_buffer_register(kvd_client *client, void *buffer, size_t size);

/* Frees or unregisters. Fails while an operation uses the buffer, or while it is lent. */
KVD_API kvd_status kvd_buffer_release(kvd_client *client, void *buffer);

/*
 * After KVD_BUFFER_LENT, a stalled daemon on this host may still finish one copy to or from the
 * buffer that holds this address. Returns KVD_OK once it cannot, and KVD_BUFFER_LENT if it
 * still can after wait_ms.
 */
KVD_API kvd_status kvd_buffer_wait(kvd_client *client, const void *address, int wait_ms);

/* ---- Listing keys ---- */

typedef struct kvd_scan kvd_scan;

/*
 * A cursor over the keys that start with prefix, on every node. A key that exists throughout
 * the scan comes exactly once; one that is added or removed meanwhile may or may not.
 * The prefix is copied. The cursor uses the handle, so close the cursor first.
 */
KVD_API kvd_status kvd_scan_open(kvd_client *client, const void *prefix, size_t prefix_size,
                                 kvd_scan **scan);

/*
 * The same on one node, so that the others can be listed while it is down. In a managed cluster it
 * lists the slots that the node leads at the first kvd_scan_next(), wherever they then move.
 */
KVD_API kvd_status kvd_scan_open_node(kvd_client *client, size_t node, const void *prefix,
                                      size_t prefix_size, kvd_scan **scan);

/*
 * KVD_NOT_FOUND at the end. The key has at most KVD_MAX_KEY_SIZE bytes, and is valid until the next
 * call. After an error other than KVD_PROTOCOL, try again; keys may then come a second time.
 */
KVD_API kvd_status kvd_scan_next(kvd_scan *scan, kvd_key *key);
KVD_API void kvd_scan_close(kvd_scan *scan);

/*
 * Deletes the keys that start with prefix; not atomic. deleted may be NULL. If a node fails, the
 * call goes on to the others and then fails too. At least *deleted keys are gone.
 */
KVD_API kvd_status kvd_clear(kvd_client *client, const void *prefix, size_t prefix_size,
                             uint64_t *deleted);

/* ---- Nodes and counters ---- */

/* The strings are valid until the handle's next call. */
typedef struct kvd_node_info {
    size_t size;
    const char *name;
    const char *cluster;
    const char *address;   /* where it was reached, or "" */
    const char *transport; /* "shm", "rdma", "tcp", "tls", or "" if it is down */
    const char *error;     /* why it is down, or "" */
    kvd_status status;     /* KVD_OK while connected */
    uint32_t workers;
    uint64_t epoch;       /* of the handle's map of a managed cluster; else 0 */
    const char *fallback; /* why it is "tcp" where the address allows RDMA too, or "" */
    uint32_t rails;       /* the pairs of RDMA ports that are ready to carry its large values */
    uint32_t reserved;
} kvd_node_info;

/*
 * Nodes are numbered from 0. When a cluster's members have changed, any call that starts or waits
 * for an operation may change their count and their numbers. Their names last.
 */
KVD_API size_t kvd_node_count(const kvd_client *client);

/* What the handle knows now. kvd_ping() first makes that fresh. */
KVD_API kvd_status kvd_node_describe(kvd_client *client, size_t node, kvd_node_info *info);

/* The node that owns a key. In a managed cluster that is its primary, by the handle's map. */
KVD_API size_t kvd_node_of(const kvd_client *client, const void *key, size_t key_size);

/* One round trip through a worker of the node. */
KVD_API kvd_status kvd_ping(kvd_client *client, size_t node);

typedef enum kvd_counter_kind {
    KVD_COUNTER_TOTAL = 0, /* only grows */
    KVD_COUNTER_GAUGE = 1, /* a level; those of several nodes add up */
    KVD_COUNTER_PEAK = 2   /* a level; of several nodes, take the highest */
} kvd_counter_kind;

typedef void kvd_counter_fn(void *context, const char *name, kvd_counter_kind kind, uint64_t value);

/* Calls visit for each of a node's counters. */
KVD_API kvd_status kvd_node_stats(kvd_client *client, size_t node, kvd_counter_fn *visit,
                                  void *context);

/*
 * The same for the handle's own: frames_sent, frames_received, bytes_sent, bytes_received,
 * doorbells, completions, wakeups, retransmits, reconnects, bytes_staged, bytes_direct, and
 * reroutes, which counts the times that RDMA traffic has moved to another pair of ports.
 */
KVD_API void kvd_client_stats(const kvd_client *client, kvd_counter_fn *visit, void *context);

typedef struct kvd_session_info {
    size_t size;
    const char *address;   /* the client's */
    const char *transport; /* "shm", "rdma", "tcp", "tls" or "memcached" */
    const char *user;      /* or "" for the administrator */
    uint64_t age_ms;
    uint64_t ops;
    uint64_t bytes_in; /* as the node sees it */
    uint64_t bytes_out;
    uint32_t is_member; /* 1 if it is another node, or the memcached front of one */
    uint32_t reserved;
} kvd_session_info;

/* It must not use the handle. The info is valid until it returns. */
typedef void kvd_session_fn(void *context, const kvd_session_info *info);

/*
 * Calls visit for each client that is connected to a node. A user sees only its own. A call that
 * fails may have visited some. KVD_UNSUPPORTED if the node's kvd is too old to tell.
 */
KVD_API kvd_status kvd_node_sessions(kvd_client *client, size_t node, kvd_session_fn *visit,
                                     void *context);

/*
 * The key stands for `weight` operations, may come more than once, and is valid until the function
 * returns. The function must not use the handle.
 */
typedef void kvd_sample_fn(void *context, const void *key, size_t key_size, double weight);

/*
 * Calls visit for a sample of the keys with this prefix that the node's clients have used since the
 * handle's last call. The first call starts the sampling, and it ends 2 seconds after the last.
 * Frequent calls give a larger sample. KVD_LIMIT if too many others are sampling, and
 * KVD_UNSUPPORTED if the node's kvd is too old to sample.
 */
KVD_API kvd_status kvd_node_sample(kvd_client *client, size_t node, const void *prefix,
                                   size_t prefix_size, kvd_sample_fn *visit, void *context);

/* ---- Managed clusters ---- */

/* A member is *up* if it has just given the handle its map. */
typedef struct kvd_cluster_info {
    size_t size;
    uint64_t epoch; /* of the newest map; 0, like all below, while no node has one */
    uint32_t lease_ms;
    uint32_t replicas;
    uint32_t slots;
    uint32_t slots_leaderless; /* whose primary is not up, or has restarted */
    uint32_t slots_degraded;   /* with fewer copies up and in sync than replicas, or than members */
    uint32_t slots_learning;   /* of which a member is taking a copy */
    uint32_t slots_misplaced;  /* whose copies or primary are not yet where they belong */
    uint32_t reserved;
} kvd_cluster_info;

typedef enum kvd_member_state {
    KVD_MEMBER_ACTIVE = 0,
    KVD_MEMBER_STOPPING = 1, /* it has been told to stop, and has not started since */
    KVD_MEMBER_AWAY = 2,     /* its share has gone to the others, after cluster.replace_after */
    KVD_MEMBER_LEAVING = 3   /* it is being removed */
} kvd_member_state;

typedef struct kvd_member_info {
    size_t size;
    const char *name;
    const char *zone;    /* or "" */
    const char *address; /* as the map has it */
    const char *error;   /* why it is not up, or "" */
    kvd_status status;   /* KVD_OK if it is up */
    uint32_t state;      /* a kvd_member_state */
    uint32_t primaries;  /* this and the four after it count slots */
    uint32_t backups;    /* in sync */
    uint32_t learning;
    uint32_t restarted;   /* copies that it had before a restart, and that are not in sync again */
    uint32_t sole_copies; /* of which no other member is known to have every write */
    uint32_t reserved;
} kvd_member_info;

/* It must not use the handle. The info is valid until it returns. */
typedef void kvd_member_fn(void *context, size_t node, const kvd_member_info *info);

/*
 * Asks all members for their maps, waits at most 3 seconds for silent ones, and tells how the
 * cluster stands. Unless it is NULL, visit is called for each member. KVD_UNSUPPORTED for a single
 * node or a fixed cluster.
 */
KVD_API kvd_status kvd_cluster_describe(kvd_client *client, kvd_cluster_info *info,
                                        kvd_member_fn *visit, void *context);

/*
 * These four change a managed cluster. Each returns once the map has the change, or if it had it
 * already. The slots then move by themselves, as kvd_cluster_describe() shows. KVD_FULL means that
 * they would not fit. After KVD_TIMEOUT the change may have been made, and asking again is safe.
 * They give KVD_DENIED to all but the administrator, and KVD_UNSUPPORTED for a single node or a
 * fixed cluster.
 *
 * The first moves a running member's slots to the others, after which its kvd exits. Both removals
 * give KVD_NOT_FOUND if no member has the name, which is also so once a removal has finished.
 */
KVD_API kvd_status kvd_cluster_remove(kvd_client *client, const char *name);

/*
 * Removes a member that is dead for good. The slots of which it has the sole copy lose their keys.
 * KVD_VERSION_MISMATCH if those are more than most_lost.
 */
KVD_API kvd_status kvd_cluster_remove_dead(kvd_client *client, const char *name,
                                           uint32_t most_lost);

/* These take 1 to 3 copies, and 100 to 60000 ms. Any other number is KVD_INVALID. */
KVD_API kvd_status kvd_cluster_set_replicas(kvd_client *client, uint32_t replicas);
KVD_API kvd_status kvd_cluster_set_lease(kvd_client *client, uint32_t lease_ms);

#ifdef __cplusplus
}
#endif

#endif
