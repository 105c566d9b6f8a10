kvd.conf(5)

# NAME

kvd.conf - settings of the kvd key-value store

# SYNOPSIS

*kvd -c /etc/kvd/kvd.conf*

# DESCRIPTION

The file has the syntax of libconfig. A setting whose name has a dot stands in a
group, or under its full name:

```
memory = "4G";                # a comment
listen = ["127.0.0.1", "[::1]:7611"];
storage = { dir = "/var/lib/kvd"; sync = "always"; };
log.level = "debug";
```

Sizes and counts take K, M, G and T in any case, with or without a space, and with
or without i, B or iB, all as powers of 1024: 4G and 4Gi are the same.
Quotes around a value, and the semicolon after it, may
be left out. Words such as *evict* may have any case. A relative path starts from
the daemon's working directory. *@include* is not supported.

Times are written like 250ms, 10s, 5m, 2h or 1d.

An unknown or repeated setting is an error. *kvd -c* _FILE_ *--check* names the
file, the line, the setting and what would be right.

# SETTINGS

Each is shown with its default, if it has one.

*memory* = 1G
	The budget for index, keys and values. Pages are touched as they are needed.
	Takes 4M to 64T.

*prefault* = false
	Whether to touch all of memory at the start, so that no request waits for a
	page. Takes true, false.

*when_full* = reject
	Whether a full store refuses writes, or evicts keys to make room. Takes
	reject, evict. Follows a reload.

*workers* = auto
	The number of workers. Each is a thread that owns a share of the keys. Takes
	1 to 256, or auto.

*cpus*
	The CPUs to pin the workers to, such as 0-3,8.

*socket*
	The path of the Unix socket, or the word none. By default each user has one.

*socket_mode* = 0600
	The permissions of the socket. Whoever may write to it may use the store.

*socket_group*
	The group of the socket, if not that of the daemon.

*listen*
	The addresses for RDMA and TCP clients, each as HOST[:PORT]. Takes up to 8;
	the default port is 7611.

*advertise*
	The addresses that other hosts are told. By default they follow from listen.
	Takes up to 8; the default port is 7611.

*log.level* = info
	The least serious messages that are logged. Takes error, warning, info,
	debug. Follows a reload.

*log.format* = text
	Whether each line of the log is text or a JSON object. Takes text, json.
	Follows a reload.

*sessions.max* = 4096
	The most clients at a time. Takes 1 to 1M. Follows a reload.

*sessions.memory* = 2G
	The bound on the rings and reply caches of all clients together. Takes 256K
	to 1T. Follows a reload.

*rdma.enable* = auto
	Whether to serve RDMA clients. With true, a missing device is an error. Takes
	auto, true, false.

*rdma.device*
	The RDMA devices to use, such as mlx5_0,mlx5_1. By default they follow from
	listen.

*rdma.port* = auto
	The port of the RDMA device. Takes 1 to 255, or auto.

*rdma.gid_index* = auto
	The entry in the GID table of that port. Takes 0 to 255, or auto.

*rdma.traffic_class* = auto
	The traffic class of every packet. Clients learn it from the server. Takes 0
	to 255, or auto.

*rdma.service_level* = auto
	The service level of every packet. Clients learn it from the server. Takes 0
	to 15, or auto.

*rdma.pkey* = auto
	The partition key, such as 0x8001. Clients learn it from the server. Takes 1
	to 65535, or auto.

*rdma.requests* = auto
	The kind of queue pair for requests. With auto it is UC where both ends have
	that. Takes auto, uc, rc.

*auth.secret_file*
	The file that holds the shared secret: any 16 or more bytes. Follows a
	reload.

*auth.second_secret_file*
	A secret that is accepted too, while the shared one is being changed.
	Follows a reload.

*auth.users_file*
	The file that lists the users, each with its secret and what it may do.
	Follows a reload.

*auth.allow_anonymous* = false
	Whether clients on the network are served without a secret. Takes true,
	false.

*tls.required* = false
	Whether to refuse TCP in the clear, and to reach other nodes only through
	TLS. Takes true, false.

*registry.servers*
	The memcached servers to publish this node in, each as HOST[:PORT]. Takes up
	to 8; the default port is 11211.

*cluster.name* = default
	The name of the cluster in the registry and in etcd.

*cluster.node*
	The name of this node. By default it is the name of the host.

*cluster.members*
	The names of all nodes, this one included. By default this node is alone.
	Takes up to 64.

*cluster.etcd*
	The URLs of etcd. They make this node a member of a managed cluster. Takes
	up to 8; the default port is 2379.

*cluster.etcd_ca*
	The PEM file of the authority that signed etcd's certificate, if not the
	system's.

*cluster.etcd_cert*
	The PEM file of the certificate that this node shows to etcd.

*cluster.etcd_key*
	The PEM file of that certificate's key.

*cluster.etcd_user*
	The user as whom this node logs in to etcd.

*cluster.etcd_password_file*
	The file that holds that user's password.

*cluster.replicas* = 2
	The copies of each key, the primary included. After the founding, only kvctl
	changes it. Takes 1 to 3.

*cluster.min_copies* = auto
	The copies in sync that a write needs. With auto it is all but one, and at
	least 1. Takes 1 to 3, or auto.

*cluster.lease* = 1s
	How long a silent node keeps its slots. After the founding, only kvctl changes
	it. Takes 100ms to 1m.

*cluster.replace_after* = 5m
	How long a node may be away before its copies are made elsewhere. Takes 1s
	to 365d.

*cluster.zone*
	The rack or the like of this node. A key's copies go to different zones.

*gpu.memory* = 0
	The GPU memory for large values. With 0 no GPU is used. Takes 0 to 64T.

*gpu.device* = 0
	The GPU that holds large values. Takes 0 to 63.

*gpu.min_value* = 64K
	The smallest value that goes to the GPU. Takes 0 to 1G.

*gpu.direct* = auto
	Whether NICs reach that GPU directly. With auto, those that share a PCIe
	switch with it do. Takes auto, always, never.

*storage.dir*
	The directory for the journal. Without one, nothing survives a restart.

*storage.sync* = second
	When changes reach the disk: before each reply, within a second, or at a
	clean stop. Takes always, second, shutdown.

*disk.dir*
	The directory for the large values that a cache would otherwise evict.

*disk.size* = 0
	The most that disk.dir holds. It must be set with disk.dir, to 16M or
	more. Takes 0 to 1024T.

*disk.min_value* = 64K
	The smallest value that goes to disk.dir. Takes 8K to 1G.

*memcached.listen*
	The addresses for clients of the memcached protocol, each as HOST:PORT. Takes
	up to 8; the default port is 11211.

*memcached.max_value* = 1M
	The largest value that the memcached protocol stores. Takes 1 to 1G.

*memcached.allow_anonymous* = false
	Whether the memcached protocol may listen beyond loopback. It opens no other
	link. Takes true, false.

*memcached.user*
	The user whose rules the memcached protocol follows. It is needed where
	there are users.

*metrics.listen*
	The addresses for /metrics, /healthz and /readyz, each as HOST:PORT. Takes up to 8.

# CGROUPS

With *workers* = auto there is one worker for each of *cpus*, else for half of
the CPUs that kvd may use. No more CPUs count than its cgroup's quota allows.
kvd warns if there are more workers than that quota, or if *memory* leaves less
than a tenth of the cgroup's limit, or less than 64 MiB.

# RULES

- *memory* must be at least 1M for each worker.
- *socket* = none turns shared memory off, and needs *listen*, *memcached.listen*
  or *registry.servers*.
- *listen* beyond loopback needs *auth.secret_file* or *auth.allow_anonymous*. So
  does a node that publishes an RDMA device in a registry.
- *memcached.listen* beyond loopback needs *memcached.allow_anonymous* or
  *auth.allow_anonymous*. On a member of a cluster, it serves all the cluster's
  keys.
- *auth.second_secret_file*, *auth.users_file* and *tls.required* need
  *auth.secret_file*.
- *auth.users_file* holds _users = ( { ... }, ... );_ where each group has a
  _name_ and a _secret_file_, and may have a _prefix_, _read_only_ and a
  _second_secret_file_. It does not go with *auth.allow_anonymous*. With it,
  *memcached.listen* needs *memcached.user*.
- *cluster.members* must include *cluster.node*. Several members need
  *registry.servers*, and each needs *listen* or an RDMA device.
- *cluster.etcd* needs *listen*, and does not go with *cluster.members*. The
  settings from *cluster.etcd_ca* to *cluster.zone* need *cluster.etcd*.
- etcd's TLS files need https:// in every URL. The certificate goes with its key,
  and the user with its password file.
- *cluster.min_copies* is at most *cluster.replicas*.
- *advertise* needs *listen*, and takes no wildcard.
- *disk.dir* needs *when_full* = evict and *disk.size*, and cannot be *storage.dir*.

# SEE ALSO

*kvd*(8), *kvctl*(1)
