libkvd(3)

# NAME

libkvd - client library of the kvd key-value store

# SYNOPSIS

```
#include <kvd.h>

kvd_status kvd_connect(const char *address, const kvd_options *options,
                       kvd_client **client);
kvd_status kvd_put(kvd_client *client, const void *key, size_t key_size,
                   const void *value, size_t value_size,
                   const kvd_put_options *options);
kvd_status kvd_get(kvd_client *client, const void *key, size_t key_size,
                   void *buffer, size_t capacity, size_t *value_size);
kvd_status kvd_delete(kvd_client *client, const void *key, size_t key_size);
void kvd_close(kvd_client *client);
const char *kvd_strerror(kvd_status status);
```

Compile and link with the flags of *pkg-config --cflags --libs kvd*. The header
declares every call, and states who owns what.

# DESCRIPTION

Keys are 1 to 512 bytes, and values 0 bytes to 1 GiB. Both may hold any bytes.
Options may be NULL; otherwise zero them, and set their _size_ field to their
size. Do the same for a structure that a call fills in. One that the library
passes to a function of yours has the library's _size_, and no field beyond that.

A handle belongs to one thread at a time. After *fork*(2), a child may only close
a handle that it inherited. The library never exits, aborts or prints.

## Connecting

*kvd_connect*(), *kvd_close*()
	Open and close a handle. Addresses, their default and the environment are those
	of *kvctl*(1). A handle reconnects by itself when a node comes back. Closing
	abandons the operations that *kvd_poll*() has not handed back, and frees their
	allocated values; free the operations themselves only afterwards.

*kvd_transport*()
	The link in use: "shm", "rdma", "tcp" or "tls".

*kvd_strerror*(), *kvd_last_error*(), *kvd_version*()
	A status in a few words; the cause and remedy of this thread's last failure;
	the library's version.

## Blocking calls

*kvd_put*(), *kvd_putv*()
	Store a value from one buffer, or from up to 512 pieces. The options give a
	time to live, and conditions on the key's presence or version.

*kvd_get*(), *kvd_getv*(), *kvd_get_range*()
	Read a value into one buffer or into pieces, or read a part of it.

*kvd_get_alloc*(), *kvd_free*()
	Read a value into memory that the library allocates, and free that.

*kvd_delete*(), *kvd_exists*(), *kvd_stat*(), *kvd_touch*(), *kvd_incr*()
	Remove a key; test for it; learn its size, version and expiry time; change its
	time to live; add to a decimal number.

## Batches and asynchronous calls

One handle's operations on one key take effect in the order given.

*kvd_batch*()
	Run an array of *kvd_op* on all their nodes at once, and wait for them.

*kvd_count_prefix*(), *kvd_count_available*()
	Count the keys of a list that exist, from the first up to one that does not. At
	a key whose node is down or silent, the first call fails and the second stops.

*kvd_lookup_prefix*()
	As *kvd_count_available*(), but a cache counts the keys as used. Eviction spares
	the counted keys for _lease_ms_, up to *KVD_MAX_LEASE_MS*, while leases cover less
	than a quarter of the node's memory. The operation *KVD_LOOKUP* does the same for
	one key, with the lease in _ttl_ms_.

*kvd_submit*(), *kvd_flush*(), *kvd_poll*(), *kvd_pending*(), *kvd_op_error*()
	Start operations; send them now; take back those that are complete; count the
	others; learn why one failed. The library borrows an operation, and all that it
	points to, until it is handed back.

*kvd_fd*(), *kvd_arm*()
	For event loops. Poll until nothing comes, and then arm. If that returns 1, wait
	for the descriptor to become readable; otherwise poll again.

## Buffers

Every call takes any memory. Large values move without a copy in the library
when they lie in the handle's buffers.

*kvd_buffer_alloc*(), *kvd_buffer_alloc_gpu*(), *kvd_buffer_register*(), *kvd_buffer_release*()
	Make a buffer in host or GPU memory, or of the caller's memory, and release it.
	Registering another handle's buffer shares it between the two.

*kvd_buffer_wait*()
	After *KVD_BUFFER_LENT*, wait until the daemon can no longer touch the buffer.

## Listing keys

*kvd_scan_open*(), *kvd_scan_open_node*(), *kvd_scan_next*(), *kvd_scan_close*()
	A cursor over the keys that start with a prefix, on every node or on one.

*kvd_clear*()
	Delete the keys that start with a prefix. If a node fails, the call goes on to the
	others and then fails too.

## Nodes and counters

*kvd_node_count*(), *kvd_node_describe*(), *kvd_node_of*(), *kvd_ping*()
	The members of the cluster; one's name and state; the owner of a key; one round
	trip. A handle follows a cluster whose members change, and the nodes then get
	other numbers.

*kvd_node_stats*(), *kvd_client_stats*()
	Visit the counters of a node, or of the handle.

*kvd_node_sessions*()
	Visit the clients that are connected to a node. A user sees only its own.

*kvd_node_sample*()
	Visit a sample of the keys that a node's clients have used since the last
	call. The node samples for 2 seconds after each.

## Managed clusters

A handle follows the cluster's map. Within its timeout it repeats reads, and
writes that are known to have changed nothing, and keeps each key's order. A write
that was in flight at a node that crashed or hung is *KVD_OUTCOME_UNKNOWN*.

*kvd_cluster_describe*()
	Ask all members for the map. Count the slots that lack a primary or a copy, and
	visit each member with its copies, its state and whether it is up. A member's
	number can change when another is removed or joins, so remember it by name.

*kvd_cluster_remove*()
	Move a running member's slots to the others, after which its *kvd* exits.

*kvd_cluster_remove_dead*()
	Remove a member that is dead for good. The slots of which it has the sole copy
	lose their keys. If those are more than _most_lost_, the status is
	*KVD_VERSION_MISMATCH*.

*kvd_cluster_set_replicas*(), *kvd_cluster_set_lease*()
	Set the copies of each key, from 1 to 3, or the lease, from 100 to 60000 ms.

These four return once the map has the change, and the slots then move by
themselves. *KVD_FULL* means that they would not fit. After *KVD_TIMEOUT* the change
may have been made, and asking again is safe. A removal that has finished
meanwhile then gives *KVD_NOT_FOUND*. Only the administrator may make these calls.

# RETURN VALUE

*KVD_OK* is 0. A call that fails has changed nothing, unless its status is one of
the last three here. The header lists the others.

*KVD_NOT_FOUND*
	There is no such key.

*KVD_EXISTS*, *KVD_VERSION_MISMATCH*
	A condition did not hold.

*KVD_BUFFER_TOO_SMALL*
	The size that is needed is in \*_value_size_.

*KVD_FULL*, *KVD_STORAGE*
	The node's memory, or its disk, is full.

*KVD_UNAVAILABLE*
	The key's node cannot be reached, or its slot has too few copies. Nothing has
	changed.

*KVD_DENIED*
	The secret or the user's name is missing or wrong, the user's rule forbids the
	operation, the node requires TLS, or the socket is not ours to use. An open
	handle whose secret is refused has first read its file again.

*KVD_TIMEOUT*, *KVD_OUTCOME_UNKNOWN*, *KVD_BUFFER_LENT*
	The node fell silent, or the connection broke. A write may have taken effect.

# SEE ALSO

*kvd*(8), *kvctl*(1)
