kvd(8)

# NAME

kvd - key-value store daemon for RDMA, shared memory and TCP

# SYNOPSIS

*kvd* [*-c* _FILE_] [*-o* _NAME_=_VALUE_]... [*--check*] [*--print-config*] [*--salvage*]

# DESCRIPTION

*kvd* keeps keys of 1 to 512 bytes, with values of up to 1 GiB, in memory. It
serves programs on its own host through shared memory, and others through RDMA
or TCP. It runs in the foreground and logs to standard error.

With no settings it takes up to 1 GiB of memory, writes nothing to disk, and
listens only on a Unix socket that belongs to the user. It refuses to listen
beyond loopback without a shared secret, unless told to allow anonymous clients.
With a secret it also takes TLS on its TCP port. Nothing else is encrypted.

With *cluster.etcd* it is a member of a managed cluster, which keeps copies of
each key and fails over. It then serves only once it has joined, and logs what it
waits for until then. It tells systemd that it is ready once it is in sync with
the others. When it is removed from the cluster it exits, and refuses its
*storage.dir* until that is emptied.

# OPTIONS

*-c*, *--config* _FILE_
	Read the settings in _FILE_; see *kvd.conf*(5). No file is read otherwise.

*-o*, *--option* _NAME_=_VALUE_
	Override one setting. The value needs no quotes, and a list takes commas.

*--check*
	Check the settings, and that the manifest in *storage.dir* suits them. Exit
	with 0 or 2. It changes nothing, and may run beside another *kvd*.

*--print-config*
	Print the settings in force, as a file that *kvd* can read again.

*--salvage*
	Keep what verifies of a damaged *storage.dir*, set the originals aside, and
	exit. Run it as root or as the directory's owner, while no *kvd* uses it.

*-h*, *--help*
	Print the options and every setting.

*-V*, *--version*
	Print the version.

# SIGNALS

*SIGTERM*, *SIGINT*
	Stop cleanly, with all data on disk if *storage.dir* is set. Large gets and
	replies that are under way get up to 3 seconds to finish, and each client is
	told which of its operations have run.

	A member of a managed cluster first hands its slots to the others, for at most
	30 seconds. A second signal cuts that short, and without etcd it is skipped.

*SIGHUP*
	Read the settings, the secrets and the users again. What can change while
	*kvd* runs does so, and the log names the rest. After an error nothing changes.

As a container's PID 1, *kvd* takes these signals as usual, and reaps orphans.

# EXIT STATUS

0 after a clean stop or a removal from the cluster, 2 for wrong usage or wrong
settings, and 1 for any other failure.

# FILES

_$XDG\_RUNTIME\_DIR/kvd.sock_, _/tmp/kvd-UID.sock_
	The default socket: the first if the user owns that directory, else the second.

_/etc/kvd/kvd.conf_
	The settings of the systemd service.

_/run/kvd/kvd.sock_
	The service's socket. Members of the group *kvd* may use it.

_/var/lib/kvd_
	The service's data.

# EXAMPLES

A cache of 8 GiB for this user:

```
kvd -o memory=8G -o when_full=evict
```

A store that keeps its data, for clients on other hosts:

```
kvctl secret kvd.secret
kvd -o listen=0.0.0.0 -o auth.secret_file=kvd.secret -o storage.dir=data
```

# SEE ALSO

*kvd.conf*(5), *kvctl*(1), *kvbench*(1), *libkvd*(3)
