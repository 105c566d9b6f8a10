kvbench(1)

# NAME

kvbench - measure and verify a kvd key-value store

# SYNOPSIS

*kvbench* [*-s* _ADDRESS_] [_OPTION_]...

# DESCRIPTION

*kvbench* stores keys, and then measures the rate and latency of operations on
them. Key number _i_, from 0, is _i_ in decimal, padded with zeros to the key
size. It overwrites whatever those keys held.

Sizes and counts take K, M, G and T, or Ki, Mi, Gi and Ti, all as powers of 1024.
Times take ms, s, m, h and d. *kvbench --help* gives every default.

# OPTIONS

## Server

*-s*, *--server* _ADDRESS_
	An address as in *kvctl*(1), or *memcached://*_HOST_:_PORT_ or
	*valkey://*_HOST_:_PORT_ for any server of those protocols.

*--secret-file* _FILE_, *--user* _NAME_, *--timeout* _TIME_
	As in *kvctl*(1), whose environment variables apply too.

*--meta*
	With *memcached://*, read with *mg* instead of *get*.

## Data

*--keys* _N_, *--key-size* _B_, *--value-size* _B_|_MIN_-_MAX_
	The number of keys, and the sizes. With a range, each PUT draws a size.

*--prefix* _TEXT_
	Put this in front of every key, a trace's too. It has up to 128 bytes, which
	come on top of the key size.

*--clean*
	Delete the keys afterwards, also after a failure, SIGINT or SIGTERM. Of a trace
	without *--prefix*, delete only the keys that this run stored.

*--ttl* _TIME_
	Store values with this time to live.

*--no-load*
	Do not store the keys first.

*--buffers* *host*|*gpu*[:_DEVICE_]|*heap*
	Where values lie. The last is ordinary memory, which the library has to copy
	through a buffer of its own.

## Operations

*--reads* _PERCENT_
	The share of GETs. The rest are PUTs.

*--dist* *uniform*|*zipf*[:_THETA_]|*sequential*
	How keys are chosen.

*--workload* *a*|*b*|*c*|*d*|*f*
	The mix and the distribution of a YCSB workload.

*--trace* _FILE_
	Read one key a line, from standard input if _FILE_ is *-*: GET it, and PUT it on
	a miss. Stores nothing first, and runs to the end of the file.

*--block-trace* _FILE_
	As *--trace*, but each line is a request to an LLM server, as the numbers of its
	prefix blocks. GET them up to the first miss, PUT the rest, and report the
	leading hits: the blocks before each request's first miss.

*--sweep*
	Measure GET and PUT at each size from 64 bytes to 64 MiB, or over the range of
	*--value-size*. Deletes its keys afterwards.

*--seed* _N_
	Repeat the choices of an earlier run.

## Load

*--threads* _N_, *--cpus* _LIST_
	The number of threads, and the CPUs to pin them to, which they take in turn.

*--depth* _N_, *--connections* _N_
	The operations in flight on each thread, and the handles that share them. A
	handle is one client of the library, with its own connections.

*--idle-sessions* _N_
	Further handles that do one GET and then sit idle.

*--duration* _TIME_, *--ops* _N_
	When to stop: at whichever comes first. *--ops* alone has no time limit, and a
	duration of 0 only stores the keys.

*--rate* _OPS_
	Operations a second, over all threads. Latency then counts from when each was due.

## Output

*--verify*
	Check every byte read against its key, and that no key goes back in time.

*--json*
	Print one JSON object.

*-q*, *--quiet*
	Show no progress.

*-h*, *--help*, *--version*
	Print the options or the version.

# EXIT STATUS

0 for a clean run; 1 after errors, wrong values, or writes whose outcome a node's
failure left unknown; 2 for wrong usage; and 3 if it could not run.

# EXAMPLES

```
kvbench --keys 8M
kvbench --depth 1
kvbench --prefix bench: --clean
kvbench --verify --threads 4 --value-size 0-64K
```

# SEE ALSO

*kvd*(8), *kvctl*(1)
