#include "daemon/front/metrics/metrics.h"

#include <microhttpd.h>
#include <stdlib.h>

#include "daemon/base/log.h"
#include "daemon/base/supervisor.h"
#include "daemon/front/metrics/exposition.h"
#include "daemon/link/listener.h"

/* One peer cannot take every connection from the others. */
enum { MAX_CONNECTIONS_OF_PEER = 16, IDLE_TIMEOUT_S = 10 };

struct metrics {
    uint32_t site_count;
    struct MHD_Daemon *sites[SETTING_MAX_ADDRESSES];
};

static enum MHD_Result respond(struct MHD_Connection *connection, unsigned code, const char *type,
                               const char *body)
{
    struct MHD_Response *response =
        MHD_create_response_from_buffer(strlen(body), (void *)body, MHD_RESPMEM_MUST_COPY);

    if (!response)
        return MHD_NO;
    MHD_add_response_header(response, MHD_HTTP_HEADER_CONTENT_TYPE, type);
    if (code == MHD_HTTP_METHOD_NOT_ALLOWED)
        MHD_add_response_header(response, MHD_HTTP_HEADER_ALLOW, "GET, HEAD");
    enum MHD_Result result = MHD_queue_response(connection, code, response);
    MHD_destroy_response(response);
    return result;
}

static enum MHD_Result say(struct MHD_Connection *connection, unsigned code, const char *text)
{
    return respond(connection, code, "text/plain; charset=utf-8", text);
}

static enum MHD_Result send_metrics(struct service_host *host, struct MHD_Connection *connection)
{
    struct counters counters = {0};
    struct exposition exposition = {.counters = &counters,
                                    .cluster = host->settings->cluster_name,
                                    .node = host->settings->cluster_node,
                                    .stalled = atomic_load(&host->stalled)};
    char *body = NULL;
    size_t size = 0;

    /* The figures of a store that is half loaded would set off alerts. */
    if (supervisor_phase() == RUN_STARTING)
        return say(connection, MHD_HTTP_SERVICE_UNAVAILABLE, "starting\n");

    FILE *out = open_memstream(&body, &size);
    if (!out)
        return MHD_NO;
    server_read_counters(host->server, &counters);
    exposition.user_count = users_read_totals(host->server, exposition.users);
    pthread_mutex_lock(&host->presence.lock);
    exposition.members = host->presence.members;
    exposition.silent_members = host->presence.silent;
    pthread_mutex_unlock(&host->presence.lock);
    exposition_write(&exposition, out);
    bool failed = ferror(out);
    enum MHD_Result result = fclose(out) == 0 && !failed && body
                                 ? respond(connection, MHD_HTTP_OK, EXPOSITION_TYPE, body)
                                 : MHD_NO;
    free(body);
    return result;
}

static enum MHD_Result send_readiness(struct MHD_Connection *connection)
{
    char why[SUPERVISOR_TEXT_SIZE];
    char line[SUPERVISOR_TEXT_SIZE + 1];

    if (supervisor_is_ready(why))
        return say(connection, MHD_HTTP_OK, "ready\n");
    snprintf(line, sizeof line, "%s\n", why);
    return say(connection, MHD_HTTP_SERVICE_UNAVAILABLE, line);
}

/* Answering before any body has been read also closes the connection, so none is left idle. */
static enum MHD_Result answer(void *context, struct MHD_Connection *connection, const char *path,
                              const char *method, const char *version, const char *upload,
                              size_t *upload_size, void **request)
{
    struct service_host *host = context;
    bool asks_readiness = strcmp(path, "/readyz") == 0;

    (void)version, (void)upload, (void)upload_size, (void)request;
    if (strcmp(method, MHD_HTTP_METHOD_GET) != 0 && strcmp(method, MHD_HTTP_METHOD_HEAD) != 0)
        return say(connection, MHD_HTTP_METHOD_NOT_ALLOWED, "use GET\n");
    if (strcmp(path, "/metrics") == 0)
        return send_metrics(host, connection);
    if (!asks_readiness && strcmp(path, "/healthz") != 0)
        return say(connection, MHD_HTTP_NOT_FOUND, "kvd serves /metrics, /healthz and /readyz\n");
    if (atomic_load(&host->stalled))
        return say(connection, MHD_HTTP_SERVICE_UNAVAILABLE, "a worker makes no progress\n");
    if (atomic_load(&host->disk_hangs))
        return say(connection, MHD_HTTP_SERVICE_UNAVAILABLE, "the disk does not answer\n");
    return asks_readiness ? send_readiness(connection) : say(connection, MHD_HTTP_OK, "ok\n");
}

static enum status metrics_close(void *state, struct error *err)
{
    struct metrics *metrics = state;

    (void)err;
    for (uint32_t i = 0; i < metrics->site_count; i++)
        MHD_stop_daemon(metrics->sites[i]);
    free(metrics);
    return STATUS_OK;
}

static enum status open_site(struct service_host *host, const struct sockaddr_storage *address,
                             struct MHD_Daemon **site, struct error *err)
{
    char text[ENDPOINT_TEXT_SIZE];
    int fd;

    if (listener_bind(address, &fd, err))
        return err->status;
    sockaddr_format(text, address);
    /* clang-format off */
    *site = MHD_start_daemon(
        MHD_USE_POLL_INTERNAL_THREAD | MHD_USE_ITC, 0, NULL, NULL, answer, host,
        MHD_OPTION_LISTEN_SOCKET, fd,
        MHD_OPTION_CONNECTION_LIMIT, (unsigned)METRICS_MAX_CONNECTIONS,
        MHD_OPTION_PER_IP_CONNECTION_LIMIT, (unsigned)MAX_CONNECTIONS_OF_PEER,
        MHD_OPTION_CONNECTION_TIMEOUT, (unsigned)IDLE_TIMEOUT_S,
        MHD_OPTION_END);
    /* clang-format on */
    if (!*site)
        return FAIL(err, STATUS_SYSTEM, "cannot serve HTTP on %s: %m", text);
    log_info("serving metrics at http://%s/metrics", text);
    return STATUS_OK;
}

static enum status metrics_open(struct service_host *host, void **state, struct error *err)
{
    const struct socket_addresses *addresses = &host->settings->metrics_listen.resolved;

    if (addresses->count == 0)
        return STATUS_OK;
    struct metrics *metrics = calloc(1, sizeof *metrics);
    if (!metrics)
        return FAIL(err, STATUS_NO_MEMORY, "metrics.listen: out of memory");
    for (; metrics->site_count < addresses->count; metrics->site_count++) {
        uint32_t i = metrics->site_count;

        if (open_site(host, &addresses->items[i], &metrics->sites[i], err)) {
            error_prefix(err, "metrics.listen");
            metrics_close(metrics, err);
            return err->status;
        }
    }
    *state = metrics;
    return STATUS_OK;
}

/* It answers from open to close, so that no probe takes a long load or save for a hang. */
const struct service metrics_service = {
    .open = metrics_open,
    .close = metrics_close,
};
