/* kvd's own protocol, through the library. */
#include "client/kvbench/driver.h"

static enum status checked(kvd_status status, struct error *err)
{
    return status == KVD_OK ? STATUS_OK : FAIL(err, (enum status)status, "%s", kvd_last_error());
}

static enum status native_connect(const struct options *options, void **handle, struct error *err)
{
    kvd_options settings = {.size = sizeof settings,
                            .timeout_ms = options->timeout_ms,
                            .secret_file = options->secret_file,
                            .user = options->user};
    kvd_client *client = NULL;
    kvd_status status = kvd_connect(options->address, &settings, &client);

    *handle = client;
    return checked(status, err);
}

static void native_close(void *handle)
{
    kvd_close(handle);
}

static const char *native_transport(void *handle)
{
    return kvd_transport(handle);
}

static enum status native_buffer_alloc(void *handle, const struct options *options, size_t size,
                                       void **buffer, struct error *err)
{
    if (options->buffers == BUFFERS_GPU)
        return checked(kvd_buffer_alloc_gpu(handle, (int)options->gpu_device, size, buffer), err);
    return checked(kvd_buffer_alloc(handle, size, buffer), err);
}

static void native_submit(void *handle, kvd_op *const *ops, size_t count)
{
    kvd_submit(handle, ops, count);
}

static void native_flush(void *handle)
{
    kvd_flush(handle);
}

static size_t native_poll(void *handle, kvd_op **done, size_t capacity, bool wait)
{
    return kvd_poll(handle, done, capacity, wait ? -1 : 0);
}

static int native_arm(void *handle)
{
    return kvd_arm(handle) ? kvd_fd(handle) : -1;
}

static const char *native_op_error(void *handle, const kvd_op *op)
{
    return kvd_op_error(handle, op);
}

static void native_stats(void *handle, kvd_counter_fn *visit, void *context)
{
    kvd_client_stats(handle, visit, context);
}

const struct driver native_driver = {
    .connect = native_connect,
    .close = native_close,
    .transport = native_transport,
    .buffer_alloc = native_buffer_alloc,
    .submit = native_submit,
    .flush = native_flush,
    .poll = native_poll,
    .arm = native_arm,
    .op_error = native_op_error,
    .stats = native_stats,
};
