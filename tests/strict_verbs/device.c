/* What the device says of itself, and address handles. */
#include "tests/strict_verbs/strict.h"

#include <limits.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <sys/prctl.h>

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static __typeof__(((struct verbs_context *)NULL)->query_port) real_query_port;

void violation(const char *format, ...)
{
    va_list args;

    va_start(args, format);
    fputs("strict verbs: VIOLATION: ", stderr);
    vfprintf(stderr, format, args);
    fputc('\n', stderr);
    abort();
}

void tell(const char *format, ...)
{
    char line[256];
    va_list args;

    va_start(args, format);
    vsnprintf(line, sizeof line, format, args);
    va_end(args);
    if (getenv("STRICT_VERBS_TELL"))
        fprintf(stderr, "strict verbs: %s\n", line);
}

void check_may_block(const char *what)
{
    char thread[16] = "";

    prctl(PR_GET_NAME, thread);
    REQUIRE(strcmp(thread, "kvd-rdma-bulk") != 0, "the bulk thread would wait to %s", what);
}

__attribute__((visibility("default"))) char *realpath(const char *name, char *resolved)
{
    const char *tree = getenv("STRICT_VERBS_SYSFS");
    char made_up[PATH_MAX];

    if (!tree || strncmp(name, "/sys/", strlen("/sys/")) != 0)
        return REAL(realpath)(name, resolved);
    snprintf(made_up, sizeof made_up, "%s%s", tree, name + strlen("/sys"));
    return REAL(realpath)(made_up, resolved);
}

int lock_records(void)
{
    return pthread_mutex_lock(&lock);
}

void unlock_records(const int *unused)
{
    (void)unused;
    pthread_mutex_unlock(&lock);
}

static void before_fork(void)
{
    lock_records();
}

static void after_fork(void)
{
    unlock_records(NULL);
}

__attribute__((constructor)) static void prepare_for_forks(void)
{
    pthread_atfork(before_fork, after_fork, after_fork);
}

static int query_port(struct ibv_context *context, uint8_t port, struct ibv_port_attr *attr,
                      size_t size)
{
    int failure = real_query_port(context, port, attr, size);

    attr->max_msg_sz = MAX_MESSAGE;
    return failure;
}

uint32_t active_mtu(struct ibv_context *context)
{
    struct ibv_port_attr attr;

    REQUIRE(ibv_query_port(context, 1, &attr) == 0, "the port cannot be queried");
    return 128U << attr.active_mtu;
}

struct ibv_context *ibv_open_device(struct ibv_device *device)
{
    struct ibv_context *context = REAL(ibv_open_device)(device);

    if (context) {
        real_query_port = verbs_get_ctx(context)->query_port;
        verbs_get_ctx(context)->query_port = query_port;
        watch_queues(context);
        context->num_comp_vectors = COMPLETION_VECTORS;
        tell("opened %s", device->name);
    }
    return context;
}

int ibv_query_device(struct ibv_context *context, struct ibv_device_attr *attr)
{
    int failure = REAL(ibv_query_device)(context, attr);

    attr->max_sge = attr->max_sge_rd = MAX_PIECES;
    attr->max_qp_rd_atom = attr->max_qp_init_rd_atom = MAX_READS;
    attr->max_qp_wr = attr->max_cqe = MAX_QUEUE;
    return failure;
}

void check_address(const struct ibv_ah_attr *address)
{
    const char *wanted = getenv("STRICT_VERBS_FABRIC");
    char has[16];

    REQUIRE(address->is_global && address->grh.hop_limit > 1, "an address cannot cross a router");
    snprintf(has, sizeof has, "%u,%u", address->grh.traffic_class, address->sl);
    REQUIRE(!wanted || strcmp(has, wanted) == 0, "traffic class and service level are %s", has);
}

struct ibv_ah *ibv_create_ah(struct ibv_pd *pd, struct ibv_ah_attr *attr)
{
    check_may_block("make an address handle");
    check_address(attr);
    return REAL(ibv_create_ah)(pd, attr);
}

int ibv_destroy_ah(struct ibv_ah *ah)
{
    LOCKED;

    REQUIRE(!is_in_flight(ah), "an address handle is destroyed before its sends have completed");
    return REAL(ibv_destroy_ah)(ah);
}
