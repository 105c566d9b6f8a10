/* Initialisation, contexts, and the failures that a test asks for. */
#include "tests/fake_cuda/fake.h"

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <unistd.h>

enum { MAX_NESTING = 8, RULE_SIZE = 128 };

atomic_int outstanding;

static atomic_bool initialised;
static bool forked;
static struct CUctx_st contexts[MAX_DEVICES] = {{0, 0}, {1, 0}, {2, 0}, {3, 0}};
static _Thread_local CUcontext stack[MAX_NESTING];
static _Thread_local int depth;

int fake_cuda_outstanding(void)
{
    return outstanding;
}

void misuse(const char *what)
{
    fprintf(stderr, "stand-in CUDA driver: %s\n", what);
    abort();
}

long setting(const char *name, long otherwise)
{
    const char *text = getenv(name);

    return text ? strtol(text, NULL, 10) : otherwise;
}

bool denied(const char *feature)
{
    const char *list = getenv("FAKE_CUDA_DENY");

    return list && strstr(list, feature);
}

static long next_field(const char **rule, long otherwise)
{
    char *end;

    if (**rule != ':')
        return otherwise;
    long value = strtol(*rule + 1, &end, 10);
    *rule = end;
    return value;
}

/* Counts the calls that a rule has matched. A new rule starts again from 0. */
static long count_match(const char *rule)
{
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    static char counted[RULE_SIZE];
    static long matches;

    pthread_mutex_lock(&lock);
    if (strcmp(counted, rule) != 0) {
        snprintf(counted, sizeof counted, "%s", rule);
        matches = 0;
    }
    long earlier = matches++;
    pthread_mutex_unlock(&lock);
    return earlier;
}

static CUresult injected_failure(const char *symbol)
{
    const char *rule = getenv("FAKE_CUDA_FAIL");
    const char *gate = getenv("FAKE_CUDA_FAIL_WHILE");
    size_t length = strlen(symbol);

    if (!rule || strcspn(rule, ":") != length || strncmp(rule, symbol, length) != 0 ||
        (gate && access(gate, F_OK) != 0))
        return CUDA_SUCCESS;

    const char *fields = rule + length;
    long skip = next_field(&fields, 0);
    long times = next_field(&fields, INT32_MAX);
    long error = next_field(&fields, CUDA_ERROR_UNKNOWN);
    long earlier = count_match(rule);
    return earlier >= skip && earlier - skip < times ? (CUresult)error : CUDA_SUCCESS;
}

CUcontext current_context(void)
{
    return depth > 0 ? stack[depth - 1] : NULL;
}

CUresult admit(const char *symbol, enum need need)
{
    char thread[16] = "";

    prctl(PR_GET_NAME, thread);
    if (strcmp(thread, "kvd-rdma-bulk") == 0)
        misuse("the driver can block, and was called on a NIC's bulk thread");
    if (need >= INITIALISED && (!initialised || forked))
        return CUDA_ERROR_NOT_INITIALIZED;
    if (need == CONTEXT && !current_context())
        return CUDA_ERROR_INVALID_CONTEXT;
    if (need == CONTEXT && current_context()->retained == 0)
        misuse("the current context has been released");
    return injected_failure(symbol);
}

static void note_fork(void)
{
    forked = true;
}

CUresult cuInit(unsigned flags)
{
    ADMIT(NOTHING);
    if (flags != 0)
        return CUDA_ERROR_INVALID_VALUE;
    if (forked)
        return CUDA_ERROR_NOT_INITIALIZED;
    if (!atomic_exchange(&initialised, true))
        pthread_atfork(NULL, NULL, note_fork);
    return CUDA_SUCCESS;
}

CUresult cuGetErrorString(CUresult error, const char **text)
{
    *text = NULL;
    ADMIT(NOTHING);
    *text = error == CUDA_ERROR_OUT_OF_MEMORY ? "out of memory" : "the stand-in refused";
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device)
{
    ADMIT(INITIALISED);
    *context = &contexts[device];
    contexts[device].retained++;
    outstanding++;
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRelease_v2(CUdevice device)
{
    ADMIT(INITIALISED);
    if (contexts[device].retained-- == 0)
        misuse("a context was released more often than it was retained");
    outstanding--;
    return CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent_v2(CUcontext context)
{
    ADMIT(INITIALISED);
    if (depth == MAX_NESTING)
        misuse("contexts are pushed and never popped");
    stack[depth++] = context;
    return CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent_v2(CUcontext *context)
{
    ADMIT(CONTEXT);
    depth--;
    if (context)
        *context = stack[depth];
    return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext *context)
{
    ADMIT(INITIALISED);
    *context = current_context();
    return CUDA_SUCCESS;
}
