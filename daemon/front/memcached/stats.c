#include "daemon/front/memcached/stats.h"

#include <inttypes.h>
#include <stdarg.h>
#include <sys/resource.h>
#include <unistd.h>

#include "daemon/front/memcached/connection.h"
#include "daemon/front/memcached/parse.h"
#include "daemon/settings/settings.h"
#include "proto/base/clock.h"

enum { MAX_STAT_LINE = 2 * ENDPOINT_TEXT_SIZE };

__attribute__((format(printf, 2, 3))) static void print_line(struct mc_errand *errand,
                                                             const char *format, ...)
{
    va_list arguments;

    if (errand->status != STATUS_OK || !mc_buffer_reserve(errand->out, MAX_STAT_LINE + 2)) {
        errand->status = STATUS_NO_MEMORY;
        return;
    }

    char *line = (char *)mc_buffer_room(errand->out);
    va_start(arguments, format);
    vsnprintf(line, MAX_STAT_LINE, format, arguments);
    va_end(arguments);
    mc_buffer_filled(errand->out, mempcpy(line + strlen(line), "\r\n", 2));
}

static void print_number(struct mc_errand *errand, const char *name, uint64_t number)
{
    print_line(errand, "STAT %s %" PRIu64, name, number);
}

static void print_process(struct mc_errand *errand, const struct counters *server)
{
    struct rusage usage = {0};

    getrusage(RUSAGE_SELF, &usage);
    print_number(errand, "pid", (uint64_t)getpid());
    print_number(errand, "uptime", server->uptime_seconds);
    print_number(errand, "time", errand->at->now_ms / 1000);
    print_line(errand, "STAT version " MC_VERSION);
    print_number(errand, "pointer_size", sizeof(void *) * CHAR_BIT);
    print_line(errand, "STAT rusage_user %ld.%06ld", usage.ru_utime.tv_sec, usage.ru_utime.tv_usec);
    print_line(errand, "STAT rusage_system %ld.%06ld", usage.ru_stime.tv_sec,
               usage.ru_stime.tv_usec);
}

static void print_general(struct mc_stats *stats, const struct counters *server)
{
    struct mc_errand *errand = &stats->errand;
    const struct mc_home *first = errand->at;
    const struct mc_front *front = first->front;

    print_process(errand, server);
    print_number(errand, "max_connections", front->max_connections);
    print_number(errand, "curr_connections", server->sessions_memcached);
    print_number(errand, "rejected_connections", front->rejected_connections);
#define AS_LINE(name) print_number(errand, #name, stats->sum.name);
    MC_COUNTS(AS_LINE)
#undef AS_LINE
    print_number(errand, "limit_maxbytes", server->memory_limit);
    print_number(errand, "accepting_conns", server->sessions < front->max_connections);
    print_number(errand, "threads", front->home_count);
    print_number(errand, "hash_bytes", server->memory_index);
    print_number(errand, "bytes", server->data_bytes);
    print_number(errand, "curr_items", server->keys);
    print_number(errand, "total_items", server->puts - first->puts_at_reset);
    print_number(errand, "evictions", server->evictions - first->evictions_at_reset);
    print_number(errand, "reclaimed", server->expirations - first->expirations_at_reset);
}

static void print_settings(struct mc_errand *errand, const struct counters *server)
{
    const struct mc_front *front = errand->at->front;
    const struct endpoint *endpoint = &front->settings->memcached_listen.items[0];

    print_number(errand, "maxbytes", server->memory_limit);
    print_number(errand, "maxconns", front->max_connections);
    print_number(errand, "tcpport", endpoint->port);
    print_number(errand, "udpport", 0);
    print_line(errand, "STAT inter %s", endpoint->host);
    print_line(errand, "STAT evictions %s", front->evicts ? "on" : "off");
    print_number(errand, "num_threads", front->home_count);
    print_line(errand, "STAT cas_enabled yes");
    print_line(errand, "STAT binding_protocol ascii");
    print_line(errand, "STAT auth_enabled_sasl no");
    print_line(errand, "STAT auth_enabled_ascii no");
    print_number(errand, "item_size_max", front->max_value);
    print_line(errand, "STAT flush_enabled yes");
    print_line(errand, "STAT shutdown_command no");
    print_line(errand, "STAT lru_crawler no");
    print_line(errand, "STAT ssl_enabled no");
}

static void print_connections(struct mc_errand *errand)
{
    static const char *const states[] = {[MC_BUSY] = "conn_parse_cmd",
                                         [MC_AWAITS_INPUT] = "conn_waiting",
                                         [MC_AWAITS_OUTPUT] = "conn_mwrite",
                                         [MC_AWAITS_MEMORY] = "conn_nread"};
    uint64_t now_ms = errand->at->now_ms;

    LIST_EACH (node, &errand->at->connections) {
        const struct mc_connection *connection = CONTAINER_OF(node, struct mc_connection, listed);
        int fd = connection->watch.fd;

        print_line(errand, "STAT %d:addr tcp:%s", fd, connection->peer);
        print_line(errand, "STAT %d:listen_addr tcp:%s", fd, connection->listen_address);
        print_line(errand, "STAT %d:state %s", fd, states[connection->state]);
        print_line(errand, "STAT %d:secs_since_last_cmd %" PRIu64, fd,
                   (now_ms - MIN(connection->active_ms, now_ms)) / 1000);
    }
}

/* At the first home, which keeps the totals of the last reset. */
static void report(struct mc_errand *errand)
{
    struct mc_stats *stats = CONTAINER_OF(errand, struct mc_stats, errand);
    struct mc_home *first = errand->at;
    enum mc_mode mode = errand->request->mode;
    struct counters server = {0};

    server_read_counters(first->front->server, &server);
    if (mode == MC_STATS_GENERAL) {
        print_general(stats, &server);
    } else if (mode == MC_STATS_SETTINGS) {
        print_settings(errand, &server);
    } else if (mode == MC_STATS_SLABS) {
        print_number(errand, "active_slabs", 0);
        print_number(errand, "total_malloced", server.memory_used);
    } else if (mode == MC_STATS_RESET) {
        first->front->rejected_connections = 0;
        first->puts_at_reset = server.puts;
        first->evictions_at_reset = server.evictions;
        first->expirations_at_reset = server.expirations;
    }
    print_line(errand, mode == MC_STATS_RESET ? "RESET" : "END");

    if (errand->status != STATUS_OK) {
        errand->out->end = errand->out->start + stats->size_before;
        errand->status = STATUS_OK;
        print_line(errand, "SERVER_ERROR out of memory writing stats");
    }
    mc_errand_return(errand);
}

static void visit(struct mc_errand *errand)
{
    struct mc_stats *stats = CONTAINER_OF(errand, struct mc_stats, errand);
    struct mc_home *home = errand->at;

    partition_publish_stats(home->worker->partition);
#define AS_SUM(name) stats->sum.name += home->counts.name;
    MC_COUNTS(AS_SUM)
#undef AS_SUM
    if (errand->request->mode == MC_STATS_RESET)
        home->counts = (struct mc_counts){0};
    else if (errand->request->mode == MC_STATS_CONNS)
        print_connections(errand);
    if (!mc_errand_go_on(errand))
        mc_errand_go(errand, home->front->homes, report);
}

void mc_stats_start(struct mc_stats *stats)
{
    stats->sum = (struct mc_counts){0};
    stats->size_before = mc_buffer_size(stats->errand.out);
    mc_errand_go(&stats->errand, stats->errand.origin->front->homes, visit);
}
