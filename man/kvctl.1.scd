kvctl(1)

# NAME

kvctl - read, write and inspect a kvd key-value store

# SYNOPSIS

*kvctl* [*-s* _ADDRESS_] [_OPTION_]... _COMMAND_ [_ARGUMENT_]...

# DESCRIPTION

*kvctl* works on one running *kvd*(8), called a node, or on a whole cluster, whose
nodes are called its members. A managed cluster divides its keys into slots. It
keeps copies of each slot on several members, and one of them, the primary, serves
the slot.

# COMMANDS

*put* _KEY_ [_VALUE_]
	Store _VALUE_, or all of standard input, up to 1 GiB.

*get* _KEY_
	Print the value: its exact bytes to a pipe or file, and escaped, with a
	newline, on a terminal.

*del* _KEY_...
	Delete the keys that exist, and name the others. The status is 1 if any was
	missing.

*exists* _KEY_...
	Name the keys that do not exist. The status is 0 if all exist, and 1 otherwise.

*touch* _KEY_ _TIME_
	Make the key expire after _TIME_, or with 0 never.

*incr* _KEY_ [_BY_]
	Add _BY_, or 1, and print the sum. A missing key starts at 0.

*stat* _KEY_
	Show the value's size, version, expiry time and flags.

*keys* [_PREFIX_]
	List the keys, or those that start with _PREFIX_, which is not a pattern. If a
	node is down, list the others' keys and then fail.

*clear* [_PREFIX_]
	Delete those keys, after asking, and print how many there were.

*stats*
	Show the counters, summed over a cluster.

*clients*
	Show who is connected: address, link, user, age, operations and bytes.

*hot* [_PREFIX_]
	Sample the operations for a while, and show the most used keys.

*big* [_PREFIX_]
	Go through the keys, and show those with the largest values.

*dump*
	Write the whole store, with expiry times, to standard output. If a node is down,
	write the others' keys and then fail.

*load*
	Store the keys of a dump from standard input.

*ping*
	Time a round trip to each node, and name the link. Fail if any does not answer.

*cluster*
	Show each member and its state. For a managed cluster, say first what is at
	risk, and show each member's primaries, copies and lag, and what is moving.

*cluster wait*
	Return once the cluster is healthy, and meanwhile show the progress and the time
	that is left. Fail after *--timeout* without progress.

*cluster remove* _NODE_
	Move a running member's slots to the others, after which its *kvd* exits. This
	and the next two are for managed clusters. A change that would not fit is
	refused, and one that has begun goes on even if *kvctl* is interrupted.

*cluster replicas* _N_
	Keep 1 to 3 copies of each key, the primary included.

*cluster lease* _TIME_
	Set how long a silent node keeps its slots, from 100ms to 1m.

*doctor* [_ADDRESS_]
	Check this host and the way to the store. Each fault comes with its remedy.

*secret* _FILE_
	Write a new shared secret to _FILE_, which must not exist yet.

# OPTIONS

Options stand before or after the command. Put *--* before a key or value that
starts with a dash, unless it is a negative number. Times take ms, s, m, h and d,
and a bare number is seconds.

*-s*, *--server* _ADDRESS_
	The store to use; see *ADDRESSES*.

*--secret-file* _FILE_
	The shared secret.

*--user* _NAME_
	The user whose secret that is. Without one, it is the administrator's.

*--timeout* _TIME_
	Give up after this long without progress. The default is 10s.

*--ttl* _TIME_
	For *put*, and *incr* of a missing key: expire after this long.

*--if-absent*
	For *put* and *load*: leave a key that exists as it is.

*--if-version* _N_
	For *put*, *del* and *touch*: act only if the key has this version.

*-e*, *--escaped*
	Read and print keys and values with backslash escapes.

*--null*
	For *keys*: end each key with a NUL in place of a newline.

*-y*, *--yes*
	For *clear* and *cluster remove* with *--force*: do not ask.

*--force*
	For *cluster remove*: remove a member that is dead for good. Say first how many
	slots would lose their keys, and ask.

*--json*
	For *stat*, *stats*, *clients*, *hot*, *big* and *cluster*: print JSON.

*-w*, *--watch*, *--interval* _TIME_, *--count* _N_
	For *stats*: show live rates, this often and this many times, by default each
	second until interrupted. For *hot* and *big*, *--count* is the number of keys
	to show, by default 10.

*--duration* _TIME_
	For *hot*: sample for this long. The default is 3s.

*--node* _NAME_
	For *stats*, *keys*, *dump*, *clients*, *hot* and *big*: only this member of
	a cluster.

*--check*
	For *load*: verify the dump, and store nothing.

*-q*, *--quiet*
	Say nothing of progress, misses or failed conditions.

*-h*, *--help*, *-V*, *--version*
	After a command, *--help* shows its options and some examples.

# ADDRESSES

A path with a */* in it
	Shared memory, through that Unix socket.

*rdma://*_HOST_[:_PORT_], *tcp://*_HOST_[:_PORT_], *tls://*_HOST_[:_PORT_]
	That link and no other. The default port is 7611. TLS needs a secret.

_HOST_[:_PORT_]
	RDMA where both ends have it, else TCP, or TLS where the node requires that.

_HOST_[:_PORT_],_HOST_[:_PORT_]...
	Any of these nodes, and through it the whole cluster. The list may follow
	*rdma://*, *tcp://* or *tls://* too.

*registry://*_HOST_[:_PORT_]/_CLUSTER_
	Every node of a cluster, found through memcached. Add *?transport=rdma*,
	*?transport=tcp* or *?transport=tls* to forbid the other links.

# ENVIRONMENT

*KVD_SERVER*
	The address, if none is given. Without it, the socket of the user's own
	*kvd*(8) is used, or else the service's, _/run/kvd/kvd.sock_.

*KVD_SECRET_FILE*
	The shared secret, if none is given.

*KVD_USER*
	The user, if none is given.

*KVD_RDMA_DEVICE*
	The RDMA devices to use, with commas between them. By default all are used.

*KVD_GPU_DIRECT*
	Whether NICs reach GPU memory directly: auto, always or never.

# EXIT STATUS

0 for success, 1 for a miss or a failed condition, 2 for wrong usage, and 3 for
anything else, such as a store that is unreachable or full.

# EXAMPLES

```
kvctl put greeting hello --ttl 1h
kvctl get greeting
kvctl dump >backup.kvd
kvctl stats --watch
```

# SEE ALSO

*kvd*(8), *kvbench*(1), *libkvd*(3)
