/*
 * Every setting, declared once. The file reader, -o, --check, --print-config, reloading and the
 * tests of the docs all walk this table, so a new setting is one row.
 */
#pragma once

#include <limits.h>
#include <sched.h>
#include <stdio.h>

#include "daemon/settings/users.h"
#include "proto/link/address.h"
#include "proto/placement/placement.h"

/*
 * range is "LEAST..MOST" for numbers, the words for a choice, the default port for endpoints and
 * URLs, and the most bytes for text. A LIVE setting follows a reload; a FIXED one needs a restart.
 */
/* clang-format off */
/*    field                 name                    kind       default    range */
#define SETTINGS(X) \
    X(memory,               "memory",               size,      "1G",      "4M..64T",     FIXED, \
      "The budget for index, keys and values. Pages are touched as they are needed.") \
    X(prefault,             "prefault",             flag,      "false",   "",            FIXED, \
      "Whether to touch all of memory at the start, so that no request waits for a page.") \
    X(when_full,            "when_full",            choice,    "reject",  "reject|evict", LIVE, \
      "Whether a full store refuses writes, or evicts keys to make room.") \
    X(workers,              "workers",              number,    "auto",    "1..256",      FIXED, \
      "The number of workers. Each is a thread that owns a share of the keys.") \
    X(cpus,                 "cpus",                 cpus,      "",        "",            FIXED, \
      "The CPUs to pin the workers to, such as 0-3,8.") \
    X(socket,               "socket",               text,      "",        "107",         FIXED, \
      "The path of the Unix socket, or the word none. By default each user has one.") \
    X(socket_mode,          "socket_mode",          mode,      "0600",    "",            FIXED, \
      "The permissions of the socket. Whoever may write to it may use the store.") \
    X(socket_group,         "socket_group",         text,      "",        "255",         FIXED, \
      "The group of the socket, if not that of the daemon.") \
    X(listen,               "listen",               endpoints, "",        "7611",        FIXED, \
      "The addresses for RDMA and TCP clients, each as HOST[:PORT].") \
    X(advertise, "advertise", endpoints, "", "7611",                                     FIXED, \
      "The addresses that other hosts are told. By default they follow from listen.") \
    X(log_level,            "log.level",            choice,    "info", \
      "error|warning|info|debug",                                                         LIVE, \
      "The least serious messages that are logged.") \
    X(log_format,           "log.format",           choice,    "text",    "text|json",    LIVE, \
      "Whether each line of the log is text or a JSON object.") \
    X(sessions_max,         "sessions.max",         count,     "4096",    "1..1M",        LIVE, \
      "The most clients at a time.") \
    X(sessions_memory,      "sessions.memory",      size,      "2G",      "256K..1T",     LIVE, \
      "The bound on the rings and reply caches of all clients together.") \
    X(rdma_enable,          "rdma.enable",          choice,    "auto", \
      "auto|true|false",                                                                 FIXED, \
      "Whether to serve RDMA clients. With true, a missing device is an error.") \
    X(rdma_device,          "rdma.device",          devices,   "",        "511",         FIXED, \
      "The RDMA devices to use, such as mlx5_0,mlx5_1. By default they follow from listen.") \
    X(rdma_port,            "rdma.port",            number,    "auto",    "1..255",      FIXED, \
      "The port of the RDMA device.") \
    X(rdma_gid_index,       "rdma.gid_index",       number,    "auto",    "0..255",      FIXED, \
      "The entry in the GID table of that port.") \
    X(rdma_traffic_class,   "rdma.traffic_class",   number,    "auto",    "0..255",      FIXED, \
      "The traffic class of every packet. Clients learn it from the server.") \
    X(rdma_service_level,   "rdma.service_level",   number,    "auto",    "0..15",       FIXED, \
      "The service level of every packet. Clients learn it from the server.") \
    X(rdma_pkey,            "rdma.pkey",            number,    "auto",    "1..65535",    FIXED, \
      "The partition key, such as 0x8001. Clients learn it from the server.") \
    X(rdma_requests,        "rdma.requests",        choice,    "auto",    "auto|uc|rc",  FIXED, \
      "The kind of queue pair for requests. With auto it is UC where both ends have that.") \
    X(auth_secret_file,     "auth.secret_file",     text,      "",        "4095",         LIVE, \
      "The file that holds the shared secret: any 16 or more bytes.") \
    X(auth_second_secret_file, "auth.second_secret_file", text, "", "4095",               LIVE, \
      "A secret that is accepted too, while the shared one is being changed.") \
    X(auth_users_file,      "auth.users_file",      text,      "",        "4095",         LIVE, \
      "The file that lists the users, each with its secret and what it may do.") \
    X(auth_allow_anonymous, "auth.allow_anonymous", flag,      "false",   "",            FIXED, \
      "Whether clients on the network are served without a secret.") \
    X(tls_required,         "tls.required",         flag,      "false",   "",            FIXED, \
      "Whether to refuse TCP in the clear, and to reach other nodes only through TLS.") \
    X(registry_servers,     "registry.servers",     endpoints, "",        "11211",       FIXED, \
      "The memcached servers to publish this node in, each as HOST[:PORT].") \
    X(cluster_name,         "cluster.name",         name,      "default", "",            FIXED, \
      "The name of the cluster in the registry and in etcd.") \
    X(cluster_node,         "cluster.node",         name,      "",        "",            FIXED, \
      "The name of this node. By default it is the name of the host.") \
    X(cluster_members,      "cluster.members",      members,   "",        "",            FIXED, \
      "The names of all nodes, this one included. By default this node is alone.") \
    X(cluster_etcd, "cluster.etcd", urls, "", "2379",                                    FIXED, \
      "The URLs of etcd. They make this node a member of a managed cluster.") \
    X(cluster_etcd_ca, "cluster.etcd_ca", text, "", "4095",                              FIXED, \
      "The PEM file of the authority that signed etcd's certificate, if not the system's.") \
    X(cluster_etcd_cert, "cluster.etcd_cert", text, "", "4095",                          FIXED, \
      "The PEM file of the certificate that this node shows to etcd.") \
    X(cluster_etcd_key, "cluster.etcd_key", text, "", "4095",                            FIXED, \
      "The PEM file of that certificate's key.") \
    X(cluster_etcd_user, "cluster.etcd_user", text, "", "255",                           FIXED, \
      "The user as whom this node logs in to etcd.") \
    X(cluster_etcd_password_file, "cluster.etcd_password_file", text, "", "4095",        FIXED, \
      "The file that holds that user's password.") \
    X(cluster_replicas, "cluster.replicas", count, "2", "1..3",                          FIXED, \
      "The copies of each key, the primary included. After the founding, only kvctl changes it.") \
    X(cluster_min_copies, "cluster.min_copies", number, "auto", "1..3",                  FIXED, \
      "The copies in sync that a write needs. With auto it is all but one, and at least 1.") \
    X(cluster_lease, "cluster.lease", duration, "1s", "100ms..1m",                       FIXED, \
      "How long a silent node keeps its slots. After the founding, only kvctl changes it.") \
    X(cluster_replace_after, "cluster.replace_after", duration, "5m", "1s..365d",        FIXED, \
      "How long a node may be away before its copies are made elsewhere.") \
    X(cluster_zone, "cluster.zone", name, "", "",                                        FIXED, \
      "The rack or the like of this node. A key's copies go to different zones.") \
    X(gpu_memory,           "gpu.memory",           size,      "0",       "0..64T",      FIXED, \
      "The GPU memory for large values. With 0 no GPU is used.") \
    X(gpu_device,           "gpu.device",           count,     "0",       "0..63",       FIXED, \
      "The GPU that holds large values.") \
    X(gpu_min_value,        "gpu.min_value",        size,      "64K",     "0..1G",       FIXED, \
      "The smallest value that goes to the GPU.") \
    X(gpu_direct,           "gpu.direct",           choice,    "auto", \
      "auto|always|never",                                                               FIXED, \
      "Whether NICs reach that GPU directly. With auto, those that share a PCIe switch with it do.") \
    X(storage_dir,          "storage.dir",          text,      "",        "4000",        FIXED, \
      "The directory for the journal. Without one, nothing survives a restart.") \
    X(storage_sync,         "storage.sync",         choice,    "second", \
      "always|second|shutdown",                                                          FIXED, \
      "When changes reach the disk: before each reply, within a second, or at a clean stop.") \
    X(disk_dir,             "disk.dir",             text,      "",        "4000",        FIXED, \
      "The directory for the large values that a cache would otherwise evict.") \
    X(disk_size,            "disk.size",            size,      "0",       "0..1024T",    FIXED, \
      "The most that disk.dir holds. It must be set with disk.dir, to 16M or more.") \
    X(disk_min_value,       "disk.min_value",       size,      "64K",     "8K..1G",      FIXED, \
      "The smallest value that goes to disk.dir.") \
    X(memcached_listen,     "memcached.listen",     endpoints, "",        "11211",       FIXED, \
      "The addresses for clients of the memcached protocol, each as HOST:PORT.") \
    X(memcached_max_value,  "memcached.max_value",  size,      "1M",      "1..1G",       FIXED, \
      "The largest value that the memcached protocol stores.") \
    X(memcached_allow_anonymous, "memcached.allow_anonymous", flag, "false", "",         FIXED, \
      "Whether the memcached protocol may listen beyond loopback. It opens no other link.") \
    X(memcached_user,       "memcached.user",       name,      "",        "",            FIXED, \
      "The user whose rules the memcached protocol follows. It is needed where there are users.") \
    X(metrics_listen,       "metrics.listen",       endpoints, "",        "0",           FIXED, \
      "The addresses for /metrics, /healthz and /readyz, each as HOST:PORT.")
/* clang-format on */

/* A choice holds the place of its word in the range. Those of log.level, log.format and
 * gpu.direct are the enums of the same names. */
enum when_full { WHEN_FULL_REJECT, WHEN_FULL_EVICT };
enum rdma_enable { RDMA_ENABLE_AUTO, RDMA_ENABLE_TRUE, RDMA_ENABLE_FALSE };
enum rdma_requests { RDMA_REQUESTS_AUTO, RDMA_REQUESTS_UC, RDMA_REQUESTS_RC };
enum storage_sync { STORAGE_SYNC_ALWAYS, STORAGE_SYNC_SECOND, STORAGE_SYNC_SHUTDOWN };

enum { SETTING_AUTO = -1, SETTING_MAX_ENDPOINTS = 8, SETTING_MAX_ADDRESSES = 16 };

struct socket_addresses {
    uint32_t count;
    struct sockaddr_storage items[SETTING_MAX_ADDRESSES];
};

struct endpoints {
    uint32_t count;
    struct endpoint items[SETTING_MAX_ENDPOINTS];
    /*
     * For the three listen settings, after settings_finish(): what the items resolve to, each
     * address once. These were checked for loopback, so bind these and do not resolve again.
     */
    struct socket_addresses resolved;
};

struct urls {
    uint32_t count;
    struct url {
        bool tls;
        struct endpoint endpoint;
    } items[SETTING_MAX_ENDPOINTS];
};

enum { URL_TEXT_SIZE = ENDPOINT_TEXT_SIZE + 8, SETTING_PASSWORD_SIZE = 1024 };

/* "https://HOST:PORT". Returns out. */
char *url_format(char out[URL_TEXT_SIZE], const struct url *url);

typedef uint64_t size_value;
typedef uint64_t duration_value; /* in milliseconds */
typedef uint32_t count_value;
typedef int32_t number_value; /* or SETTING_AUTO */
typedef uint32_t choice_value;
typedef uint32_t mode_value;
typedef bool flag_value;
typedef char text_value[PATH_MAX];             /* "" for none */
typedef char devices_value[WIRE_ADDRESS_SIZE]; /* names with commas between them */
typedef char name_value[WIRE_NAME_SIZE];
typedef cpu_set_t cpus_value;
typedef struct endpoints endpoints_value;
typedef struct urls urls_value;
typedef struct members members_value;

enum setting_id {
#define AS_ID(field, ...) SETTING_##field,
    SETTINGS(AS_ID)
#undef AS_ID
        SETTING_COUNT
};

/* Where a value came from, for messages: a line of the file, or one of these. */
enum { ORIGIN_DEFAULT = 0, ORIGIN_OPTION = -1 };

struct settings {
#define AS_FIELD(field, name, kind, ...) kind##_value field;
    SETTINGS(AS_FIELD)
#undef AS_FIELD

    /* After settings_finish(): what the files of secrets hold, and socket_group's id or -1. */
    struct secret_pair secrets;
    struct user_list users;
    char etcd_password[SETTING_PASSWORD_SIZE];
    gid_t socket_gid;

    const char *file; /* borrowed, or NULL */
    int origins[SETTING_COUNT];
};

/* What the command line names. It is read again at each reload. */
struct settings_source {
    const char *file; /* or NULL */
    const char *const *options;
    size_t option_count;
};

/* Errors start with "FILE:LINE:" where a line is at fault, and name the setting and the remedy. */

void settings_init(struct settings *settings);

/* Applies the text of a settings file. Does no I/O: file is only its name, and is borrowed. */
enum status settings_parse(struct settings *settings, const char *file, struct bytes text,
                           struct error *err);

/* Applies one NAME=VALUE. */
enum status settings_override(struct settings *settings, const char *option, struct error *err);

/*
 * Fills in the defaults that depend on the machine, resolves names, reads the secret, and checks
 * the settings against each other. May block for as long as the resolver takes.
 */
enum status settings_finish(struct settings *settings, struct error *err);

/* All of the above, in order. */
enum status settings_load(struct settings *settings, const struct settings_source *source,
                          struct error *err);

/* After settings_take_live(): whether the new secrets and users suit the settings that stay. */
enum status settings_check_reloaded(const struct settings *settings, bool had_secret,
                                    struct error *err);

/* For a node in a registry, once it is known whether it has an RDMA device to publish. */
enum status settings_check_published(const struct settings *settings, bool with_rdma,
                                     struct error *err);

/* Whether kvd's own clients may be served beyond loopback. */
static inline bool settings_allow_network(const struct settings *settings)
{
    return settings->secrets.first.present || settings->auth_allow_anonymous;
}

#define SETTING_NO_SOCKET "none"

/* After settings_finish(). */
static inline bool settings_have_socket(const struct settings *settings)
{
    return strcmp(settings->socket, SETTING_NO_SOCKET) != 0;
}

static inline bool settings_are_managed(const struct settings *settings)
{
    return settings->cluster_etcd.count > 0;
}

/* Writes the canonical form, which settings_parse() reads back. */
void settings_print(const struct settings *settings, FILE *out);

/* Lists every setting with its default and its meaning. */
void settings_describe(FILE *out);

/* Calls changed() for each setting that differs, with fresh's value. */
void settings_compare(const struct settings *old, const struct settings *fresh,
                      void (*changed)(const char *name, const char *value, bool live));

/* Copies the settings that follow a reload, with the secrets and the users. */
void settings_take_live(struct settings *settings, const struct settings *from);
