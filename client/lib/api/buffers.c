/* The calls that allocate, register and release buffers. */
#include "client/lib/api/private.h"

static kvd_status check_arguments(const kvd_client *client, const void *buffer, size_t size)
{
    if (!client || !buffer || size == 0 || size > (size_t)INT64_MAX)
        return REFUSE(STATUS_INVALID, "a buffer needs a handle, an address and a size above 0");
    return (kvd_status)router_check_process(client->router, handle_last_error());
}

static kvd_status prepare(kvd_client *client, const void *address, enum status status)
{
    if (status == STATUS_OK)
        router_prepare_buffer(client->router,
                              buffers_find(router_buffers(client->router), address, 1));
    return (kvd_status)status;
}

static kvd_status allocate(kvd_client *client, const int *device, size_t size, void **buffer)
{
    kvd_status status = check_arguments(client, buffer, size);

    if (buffer)
        *buffer = NULL;
    if (status != KVD_OK)
        return status;
    enum status made =
        buffers_allocate(router_buffers(client->router), device, size, buffer, handle_last_error());
    return prepare(client, *buffer, made);
}

kvd_status kvd_buffer_alloc(kvd_client *client, size_t size, void **buffer)
{
    return allocate(client, NULL, size, buffer);
}

kvd_status kvd_buffer_alloc_gpu(kvd_client *client, int device, size_t size, void **buffer)
{
    return allocate(client, &device, size, buffer);
}

kvd_status kvd_buffer_register(kvd_client *client, void *buffer, size_t size)
{
    kvd_status status = check_arguments(client, buffer, size);
    if (status != KVD_OK)
        return status;
    return prepare(
        client, buffer,
        buffers_register(router_buffers(client->router), buffer, size, handle_last_error()));
}

kvd_status kvd_buffer_wait(kvd_client *client, const void *address, int wait_ms)
{
    const struct buffer *buffer =
        client ? buffers_find(router_buffers(client->router), address, 1) : NULL;

    if (!buffer)
        return REFUSE(STATUS_INVALID, "that address is in none of this handle's buffers");
    if (buffer_is_lent(buffer))
        router_wait_for_loans(client->router, wait_ms < 0 ? NEVER : (uint64_t)wait_ms * NS_PER_MS);
    if (buffer_is_lent(buffer))
        return REFUSE(STATUS_BUFFER_LENT,
                      "a stalled kvd may still copy to or from the buffer; resume or end that kvd");
    return KVD_OK;
}

kvd_status kvd_buffer_release(kvd_client *client, void *address)
{
    kvd_status status = check_arguments(client, address, 1);
    if (status != KVD_OK)
        return status;

    struct buffer *buffer = buffers_find(router_buffers(client->router), address, 1);
    if (!buffer || buffer_region(buffer)->address != address_of(address))
        return REFUSE(STATUS_INVALID,
                      "that address is not the start of one of this handle's buffers");
    status = kvd_buffer_wait(client, address, 0);
    if (status != KVD_OK)
        return status;
    return (kvd_status)router_release_buffer(client->router, buffer, handle_last_error());
}
