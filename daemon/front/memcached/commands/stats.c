#include "daemon/front/memcached/commands/stats.h"

#include <inttypes.h>
#include <stdarg.h>
#include <sys/resource.h>
#include <unistd.h>

#include "daemon/front/engine/front.h"
#include "daemon/front/memcached/commands/state.h"
#include "daemon/front/memcached/commands/words.h"
#include "daemon/serve/rules.h"
#include "daemon/settings/settings.h"

enum { MAX_NAME = 48, MAX_VALUE = ENDPOINT_TEXT_SIZE + 8, SLAB_PAGE = 1 << 20 };

struct report {
    mc_stat_writer *write;
    struct mc_counts counts; /* these two are sums over the workers visited so far */
    struct front_traffic traffic;
};

_Static_assert(sizeof(struct report) <= FRONT_SLOW_STATE_SIZE, "the engine has room for it");

bool mc_choose_report(struct mc_request *request, struct bytes name)
{
    static const struct {
        const char *name;
        enum mc_mode mode;
    } reports[] = {
        {"settings", MC_STATS_SETTINGS}, {"slabs", MC_STATS_SLABS},
        {"items", MC_STATS_ITEMS},       {"sizes", MC_STATS_SIZES},
        {"conns", MC_STATS_CONNS},       {"reset", MC_STATS_RESET},
        {"extstore", MC_STATS_EMPTY},    {"detail on", MC_STATS_EMPTY},
        {"detail off", MC_STATS_EMPTY},  {"detail dump", MC_STATS_EMPTY},
    };

    for (size_t i = 0; i < COUNT_OF(reports); i++) {
        if (mc_word_is(name, reports[i].name)) {
            request->mode = (uint8_t)reports[i].mode;
            return true;
        }
    }
    return false;
}

static struct report *report_of(struct front_slow *slow)
{
    return (void *)slow->state;
}

static struct mc_shared *shared_of(const struct front_slow *slow)
{
    return mc_worker_of(slow->context)->shared;
}

__attribute__((format(printf, 3, 4))) static void print(struct front_slow *slow, const char *name,
                                                        const char *format, ...)
{
    char value[MAX_VALUE];
    va_list arguments;

    va_start(arguments, format);
    vsnprintf(value, sizeof value, format, arguments);
    va_end(arguments);

    uint8_t *out = front_slow_reserve(slow, FRONT_MAX_ANSWER + strlen(name) + strlen(value));
    if (!out)
        slow->status = STATUS_NO_MEMORY;
    if (slow->status == STATUS_OK)
        front_slow_commit(slow,
                          report_of(slow)->write(out, mc_request_of(slow->request), name, value));
}

static void print_number(struct front_slow *slow, const char *name, uint64_t number)
{
    print(slow, name, "%" PRIu64, number);
}

static void print_process(struct front_slow *slow, const struct counters *server)
{
    struct rusage usage = {0};

    getrusage(RUSAGE_SELF, &usage);
    print_number(slow, "pid", (uint64_t)getpid());
    print_number(slow, "uptime", server->uptime_seconds);
    print_number(slow, "time", slow->context->unix_ms / 1000);
    /* Clients split a figure's line at its spaces, so each of these is one word. */
    print(slow, "version", MC_LEVEL);
    print(slow, "kvd_version", KVD_VERSION);
    print_number(slow, "pointer_size", sizeof(void *) * CHAR_BIT);
    print(slow, "rusage_user", "%ld.%06ld", usage.ru_utime.tv_sec, usage.ru_utime.tv_usec);
    print(slow, "rusage_system", "%ld.%06ld", usage.ru_stime.tv_sec, usage.ru_stime.tv_usec);
}

static void print_general(struct front_slow *slow, const struct counters *server)
{
    const struct report *report = report_of(slow);
    const struct mc_shared *shared = shared_of(slow);

    print_process(slow, server);
    print_number(slow, "max_connections", shared->max_connections);
    print_number(slow, "curr_connections", server->sessions_memcached);
    print_number(slow, "rejected_connections",
                 front_refusals(slow->context->front) - shared->refusals_at_reset);
    print_number(slow, "total_connections", report->traffic.connections);
#define AS_LINE(name) print_number(slow, #name, report->counts.name);
    MC_COUNTS(AS_LINE)
#undef AS_LINE
    print_number(slow, "bytes_read", report->traffic.bytes_read);
    print_number(slow, "bytes_written", report->traffic.bytes_written);
    print_number(slow, "limit_maxbytes", server->memory_limit);
    print_number(slow, "accepting_conns", server->sessions < shared->max_connections);
    print_number(slow, "threads", shared->server->config.workers);
    print_number(slow, "hash_bytes", server->memory_index);
    print_number(slow, "bytes", server->data_bytes);
    print_number(slow, "curr_items", server->keys);
    print_number(slow, "total_items", server->puts - shared->puts_at_reset);
    print_number(slow, "evictions", server->evictions - shared->evictions_at_reset);
    print_number(slow, "reclaimed", server->expirations - shared->expirations_at_reset);
}

static void print_settings(struct front_slow *slow, const struct counters *server)
{
    const struct mc_shared *shared = shared_of(slow);
    const struct endpoint *endpoint = &shared->settings->memcached_listen.items[0];

    print_number(slow, "maxbytes", server->memory_limit);
    print_number(slow, "maxconns", shared->max_connections);
    print_number(slow, "tcpport", endpoint->port);
    print_number(slow, "udpport", 0);
    print(slow, "inter", "%s", endpoint->host);
    print(slow, "evictions", "%s", shared->evicts ? "on" : "off");
    print_number(slow, "num_threads", shared->server->config.workers);
    print(slow, "cas_enabled", "yes");
    print(slow, "binding_protocol", "auto-negotiate");
    print(slow, "auth_enabled_sasl", "no");
    print(slow, "auth_enabled_ascii", "no");
    print_number(slow, "item_size_max", mc_worker_of(slow->context)->max_value);
    print(slow, "flush_enabled", "yes");
    print(slow, "shutdown_command", "no");
    print(slow, "dump_enabled", "yes");
    print(slow, "lru_crawler", "yes");
    print(slow, "ssl_enabled", "no");
}

/*
 * Tools look in these two reports for the slab classes whose keys they should list, so both show
 * the whole store as one class. As in memcached, a class that has no keys is left out.
 */
_Static_assert(MC_ONLY_CLASS == 1, "the names of the figures have it");

/*
 * A member of a cluster counts only its own keys, but lists those of all members. And a user with a
 * prefix is not told whether there are keys.
 */
static bool may_have_keys(const struct front_slow *slow, const struct counters *server)
{
    const struct front *front = slow->context->front;

    return server->keys > 0 || front_is_routed(front) || rule_hides_keys(front_rule(front));
}

static void print_items(struct front_slow *slow, const struct counters *server)
{
    const struct mc_shared *shared = shared_of(slow);

    if (!may_have_keys(slow, server))
        return;
    print_number(slow, "items:1:number", server->keys);
    print_number(slow, "items:1:age", 0);
    print_number(slow, "items:1:mem_requested", server->data_bytes);
    print_number(slow, "items:1:evicted", server->evictions - shared->evictions_at_reset);
    print_number(slow, "items:1:evicted_time", 0);
    print_number(slow, "items:1:outofmemory", report_of(slow)->counts.store_no_memory);
    print_number(slow, "items:1:reclaimed", server->expirations - shared->expirations_at_reset);
}

/* A chunk is as large as the mean key with its value, and the free ones fill the free memory. */
static void print_slabs(struct front_slow *slow, const struct counters *server)
{
    uint64_t keys = server->keys;
    uint64_t used = MIN(server->memory_used, server->memory_limit);

    if (may_have_keys(slow, server)) {
        uint64_t chunk = MAX(server->data_bytes / MAX(keys, 1), 1);
        uint64_t free_chunks = (server->memory_limit - used) / chunk;

        print_number(slow, "1:chunk_size", chunk);
        print_number(slow, "1:chunks_per_page", MAX(SLAB_PAGE / chunk, 1));
        print_number(slow, "1:total_pages", ROUND_UP(server->memory_limit, SLAB_PAGE) / SLAB_PAGE);
        print_number(slow, "1:total_chunks", keys + free_chunks);
        print_number(slow, "1:used_chunks", keys);
        print_number(slow, "1:free_chunks", free_chunks);
    }
    print_number(slow, "active_slabs", may_have_keys(slow, server));
    print_number(slow, "total_malloced", used);
}

static const char *client_figure(char name[MAX_NAME], const struct front_client *client,
                                 const char *figure)
{
    snprintf(name, MAX_NAME, "%d:%s", client->fd, figure);
    return name;
}

static void print_client(void *argument, const struct front_client *client)
{
    static const char *const states[] = {[FRONT_BUSY] = "conn_parse_cmd",
                                         [FRONT_AWAITS_INPUT] = "conn_waiting",
                                         [FRONT_AWAITS_OUTPUT] = "conn_mwrite",
                                         [FRONT_AWAITS_MEMORY] = "conn_nread",
                                         [FRONT_AWAITS_STORE] = "conn_io_queue"};
    struct front_slow *slow = argument;
    char name[MAX_NAME];

    print(slow, client_figure(name, client, "addr"), "tcp:%s", client->peer);
    print(slow, client_figure(name, client, "listen_addr"), "tcp:%s", client->listen_address);
    print(slow, client_figure(name, client, "state"), "%s", states[client->activity]);
    print_number(slow, client_figure(name, client, "secs_since_last_cmd"), client->idle_ms / 1000);
}

/* Runs on the first worker, which keeps the totals of the last reset. */
static void print_totals(struct front_slow *slow)
{
    struct mc_shared *shared = shared_of(slow);
    enum mc_mode mode = mc_request_of(slow->request)->mode;
    struct counters server = {0};

    server_read_counters(shared->server, &server);
    rule_hide_counters(front_rule(slow->context->front), &server);
    if (mode == MC_STATS_GENERAL) {
        print_general(slow, &server);
    } else if (mode == MC_STATS_SETTINGS) {
        print_settings(slow, &server);
    } else if (mode == MC_STATS_SLABS) {
        print_slabs(slow, &server);
    } else if (mode == MC_STATS_ITEMS) {
        print_items(slow, &server);
    } else if (mode == MC_STATS_SIZES) {
        print(slow, "sizes_status", "disabled");
    } else if (mode == MC_STATS_RESET) {
        shared->refusals_at_reset = front_refusals(slow->context->front);
        shared->puts_at_reset = server.puts;
        shared->evictions_at_reset = server.evictions;
        shared->expirations_at_reset = server.expirations;
    }
    if (slow->status != STATUS_OK)
        front_slow_discard(slow);
    front_slow_answer(slow);
}

static void visit_worker(struct front_slow *slow)
{
    struct report *report = report_of(slow);
    struct front_context *context = slow->context;
    struct mc_counts *counts = &mc_worker_of(context)->counts;
    enum mc_mode mode = mc_request_of(slow->request)->mode;

    partition_publish_stats(shared_of(slow)->server->workers[context->worker]->partition);
#define AS_SUM(name) report->counts.name += counts->name;
    MC_COUNTS(AS_SUM)
#undef AS_SUM
    report->traffic.connections += context->traffic.connections;
    report->traffic.bytes_read += context->traffic.bytes_read;
    report->traffic.bytes_written += context->traffic.bytes_written;
    if (mode == MC_STATS_RESET) {
        *counts = (struct mc_counts){0};
        context->traffic = (struct front_traffic){0};
    } else if (mode == MC_STATS_CONNS) {
        front_each_client(context, print_client, slow);
    }
    if (!front_slow_go_next(slow, visit_worker))
        front_slow_go(slow, 0, print_totals);
}

void mc_stats_start(struct front_slow *slow, mc_stat_writer *write)
{
    *report_of(slow) = (struct report){.write = write};
    front_slow_go(slow, 0, visit_worker);
}
