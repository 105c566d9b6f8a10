/*
 * Each function that libkvd calls in the libraries of libraries.h has one row here. The row defines
 * a function of that name, which passes the call on, or fails if the library is not there.
 */
#include <errno.h>
#include <infiniband/verbs.h>
#include <libmemcached/memcached.h>
#include <openssl/err.h>
#include <openssl/ssl.h>
#include <rdma/rdma_cma.h>

#include "libraries.h"

/* The macros' arguments are types and names, which cannot stand in parentheses. */
/* NOLINTBEGIN(bugprone-macro-parentheses) */
#define PICK(a, b, c, d, e, f, g, h, picked, ...) picked
#define COUNTED(macro, ...)                                                                        \
    PICK(__VA_ARGS__, macro##8, macro##7, macro##6, macro##5, macro##4, macro##3, macro##2,        \
         macro##1, )

#define TYPED1(type) type a
#define TYPED2(type, ...) type b, TYPED1(__VA_ARGS__)
#define TYPED3(type, ...) type c, TYPED2(__VA_ARGS__)
#define TYPED4(type, ...) type d, TYPED3(__VA_ARGS__)
#define TYPED5(type, ...) type e, TYPED4(__VA_ARGS__)
#define TYPED6(type, ...) type f, TYPED5(__VA_ARGS__)
#define TYPED7(type, ...) type g, TYPED6(__VA_ARGS__)
#define TYPED8(type, ...) type h, TYPED7(__VA_ARGS__)
#define NAMES1 a
#define NAMES2 b, NAMES1
#define NAMES3 c, NAMES2
#define NAMES4 d, NAMES3
#define NAMES5 e, NAMES4
#define NAMES6 f, NAMES5
#define NAMES7 g, NAMES6
#define NAMES8 h, NAMES7

typedef int bio_reader(BIO *, char *, int);
typedef int bio_writer(BIO *, const char *, int);
typedef long bio_controller(BIO *, int, long, void *);
typedef void message_watcher(int, int, int, const void *, size_t, SSL *, void *);

/* The assembler's name keeps the function hidden, whatever the library's header declares. */
#define DEFINE(library, result, name, failure, parameters, arguments)                              \
    result forward_##name parameters __asm__(#name);                                               \
    result forward_##name parameters                                                               \
    {                                                                                              \
        static void *_Atomic cache;                                                                \
        __typeof__(&name) real = library_function(LIBRARY_##library, #name, &cache);               \
        _Static_assert(__builtin_types_compatible_p(__typeof__(name), result parameters),          \
                       "the row of " #name " differs from its header");                            \
        return real ? real arguments : (result)(failure);                                          \
    }
/* NOLINTEND(bugprone-macro-parentheses) */

/* A row has the library, the result's type, the name, the result on failure, and the parameters. */
#define FORWARD(library, result, name, failure, ...)                                               \
    DEFINE(library, result, name, failure, (COUNTED(TYPED, __VA_ARGS__)(__VA_ARGS__)),             \
           (COUNTED(NAMES, __VA_ARGS__)))
#define FORWARD_NO_PARAMETERS(library, result, name, failure)                                      \
    DEFINE(library, result, name, failure, (void), ())

/* clang-format off */
FORWARD_NO_PARAMETERS(VERBS, int, ibv_fork_init, ELIBACC)
FORWARD_NO_PARAMETERS(VERBS, enum ibv_fork_status, ibv_is_fork_initialized, IBV_FORK_DISABLED)
FORWARD(VERBS, ssize_t, _ibv_query_gid_table, -ELIBACC, struct ibv_context *, struct ibv_gid_entry *, size_t, uint32_t, size_t)
FORWARD(VERBS, void, ibv_ack_async_event, 0, struct ibv_async_event *)
FORWARD(VERBS, void, ibv_ack_cq_events, 0, struct ibv_cq *, unsigned)
FORWARD(VERBS, struct ibv_pd *, ibv_alloc_pd, NULL, struct ibv_context *)
FORWARD(VERBS, int, ibv_close_device, -1, struct ibv_context *)
FORWARD(VERBS, struct ibv_ah *, ibv_create_ah, NULL, struct ibv_pd *, struct ibv_ah_attr *)
FORWARD(VERBS, struct ibv_comp_channel *, ibv_create_comp_channel, NULL, struct ibv_context *)
FORWARD(VERBS, struct ibv_cq *, ibv_create_cq, NULL, struct ibv_context *, int, void *, struct ibv_comp_channel *, int)
FORWARD(VERBS, struct ibv_qp *, ibv_create_qp, NULL, struct ibv_pd *, struct ibv_qp_init_attr *)
FORWARD(VERBS, int, ibv_dealloc_pd, ELIBACC, struct ibv_pd *)
FORWARD(VERBS, int, ibv_dereg_mr, ELIBACC, struct ibv_mr *)
FORWARD(VERBS, int, ibv_destroy_ah, ELIBACC, struct ibv_ah *)
FORWARD(VERBS, int, ibv_destroy_comp_channel, ELIBACC, struct ibv_comp_channel *)
FORWARD(VERBS, int, ibv_destroy_cq, ELIBACC, struct ibv_cq *)
FORWARD(VERBS, int, ibv_destroy_qp, ELIBACC, struct ibv_qp *)
FORWARD(VERBS, const char *, ibv_event_type_str, "unknown", enum ibv_event_type)
FORWARD(VERBS, void, ibv_free_device_list, 0, struct ibv_device **)
FORWARD(VERBS, int, ibv_get_async_event, -1, struct ibv_context *, struct ibv_async_event *)
FORWARD(VERBS, int, ibv_get_cq_event, -1, struct ibv_comp_channel *, struct ibv_cq **, void **)
FORWARD(VERBS, struct ibv_device **, ibv_get_device_list, NULL, int *)
FORWARD(VERBS, int, ibv_modify_qp, ELIBACC, struct ibv_qp *, struct ibv_qp_attr *, int)
FORWARD(VERBS, struct ibv_context *, ibv_open_device, NULL, struct ibv_device *)
FORWARD(VERBS, int, ibv_query_device, ELIBACC, struct ibv_context *, struct ibv_device_attr *)
FORWARD(VERBS, int, ibv_query_pkey, -1, struct ibv_context *, uint8_t, int, __be16 *)
FORWARD(VERBS, int, ibv_query_port, ELIBACC, struct ibv_context *, uint8_t, struct _compat_ibv_port_attr *)
FORWARD(VERBS, struct ibv_mr *, ibv_reg_dmabuf_mr, NULL, struct ibv_pd *, uint64_t, size_t, uint64_t, int, int)
FORWARD(VERBS, struct ibv_mr *, ibv_reg_mr, NULL, struct ibv_pd *, void *, size_t, int)
FORWARD(VERBS, struct ibv_mr *, ibv_reg_mr_iova2, NULL, struct ibv_pd *, void *, size_t, uint64_t, unsigned)
FORWARD(VERBS, const char *, ibv_wc_status_str, "unknown", enum ibv_wc_status)

FORWARD_NO_PARAMETERS(RDMACM, struct rdma_event_channel *, rdma_create_event_channel, NULL)
FORWARD(RDMACM, int, rdma_ack_cm_event, -1, struct rdma_cm_event *)
FORWARD(RDMACM, int, rdma_bind_addr, -1, struct rdma_cm_id *, struct sockaddr *)
FORWARD(RDMACM, int, rdma_connect, -1, struct rdma_cm_id *, struct rdma_conn_param *)
FORWARD(RDMACM, int, rdma_create_id, -1, struct rdma_event_channel *, struct rdma_cm_id **, void *, enum rdma_port_space)
FORWARD(RDMACM, void, rdma_destroy_event_channel, 0, struct rdma_event_channel *)
FORWARD(RDMACM, int, rdma_destroy_id, -1, struct rdma_cm_id *)
FORWARD(RDMACM, int, rdma_establish, -1, struct rdma_cm_id *)
FORWARD(RDMACM, const char *, rdma_event_str, "unknown", enum rdma_cm_event_type)
FORWARD(RDMACM, int, rdma_get_cm_event, -1, struct rdma_event_channel *, struct rdma_cm_event **)
FORWARD(RDMACM, int, rdma_resolve_addr, -1, struct rdma_cm_id *, struct sockaddr *, struct sockaddr *, int)
FORWARD(RDMACM, int, rdma_resolve_route, -1, struct rdma_cm_id *, int)

FORWARD(MEMCACHED, memcached_return_t, memcached_behavior_set, MEMCACHED_FAILURE, memcached_st *, memcached_behavior_t, uint64_t)
FORWARD(MEMCACHED, memcached_st *, memcached_create, NULL, memcached_st *)
FORWARD(MEMCACHED, memcached_return_t, memcached_delete, MEMCACHED_FAILURE, memcached_st *, const char *, size_t, time_t)
FORWARD(MEMCACHED, memcached_result_st *, memcached_fetch_result, NULL, memcached_st *, memcached_result_st *, memcached_return_t *)
FORWARD(MEMCACHED, void, memcached_free, 0, memcached_st *)
FORWARD(MEMCACHED, memcached_return_t, memcached_last_error, MEMCACHED_FAILURE, const memcached_st *)
FORWARD(MEMCACHED, memcached_return_t, memcached_mget, MEMCACHED_FAILURE, memcached_st *, const char *const *, const size_t *, size_t)
FORWARD(MEMCACHED, memcached_result_st *, memcached_result_create, NULL, const memcached_st *, memcached_result_st *)
FORWARD(MEMCACHED, void, memcached_result_free, 0, memcached_result_st *)
FORWARD(MEMCACHED, size_t, memcached_result_key_length, 0, const memcached_result_st *)
FORWARD(MEMCACHED, const char *, memcached_result_key_value, NULL, const memcached_result_st *)
FORWARD(MEMCACHED, size_t, memcached_result_length, 0, const memcached_result_st *)
FORWARD(MEMCACHED, const char *, memcached_result_value, NULL, const memcached_result_st *)
FORWARD(MEMCACHED, memcached_return_t, memcached_server_add, MEMCACHED_FAILURE, memcached_st *, const char *, in_port_t)
FORWARD(MEMCACHED, memcached_return_t, memcached_set, MEMCACHED_FAILURE, memcached_st *, const char *, size_t, const char *, size_t, time_t, uint32_t)

FORWARD_NO_PARAMETERS(SSL, void, ERR_clear_error, 0)
FORWARD_NO_PARAMETERS(SSL, unsigned long, ERR_peek_last_error, 0)
FORWARD_NO_PARAMETERS(SSL, const SSL_METHOD *, TLS_client_method, NULL)
FORWARD_NO_PARAMETERS(SSL, const SSL_METHOD *, TLS_server_method, NULL)
FORWARD(SSL, void, BIO_clear_flags, 0, BIO *, int)
FORWARD(SSL, void *, BIO_get_data, NULL, BIO *)
FORWARD(SSL, BIO_METHOD *, BIO_meth_new, NULL, int, const char *)
FORWARD(SSL, int, BIO_meth_set_ctrl, 0, BIO_METHOD *, bio_controller *)
FORWARD(SSL, int, BIO_meth_set_read, 0, BIO_METHOD *, bio_reader *)
FORWARD(SSL, int, BIO_meth_set_write, 0, BIO_METHOD *, bio_writer *)
FORWARD(SSL, BIO *, BIO_new, NULL, const BIO_METHOD *)
FORWARD(SSL, void, BIO_set_data, 0, BIO *, void *)
FORWARD(SSL, void, BIO_set_flags, 0, BIO *, int)
FORWARD(SSL, const char *, ERR_reason_error_string, NULL, unsigned long)
FORWARD(SSL, int, OPENSSL_init_ssl, 0, uint64_t, const OPENSSL_INIT_SETTINGS *)
FORWARD(SSL, long, SSL_CTX_ctrl, 0, SSL_CTX *, int, long, void *)
FORWARD(SSL, void, SSL_CTX_free, 0, SSL_CTX *)
FORWARD(SSL, SSL_CTX *, SSL_CTX_new, NULL, const SSL_METHOD *)
FORWARD(SSL, int, SSL_CTX_set_ciphersuites, 0, SSL_CTX *, const char *)
FORWARD(SSL, void, SSL_CTX_set_default_read_buffer_len, 0, SSL_CTX *, size_t)
FORWARD(SSL, int, SSL_CTX_set_num_tickets, 0, SSL_CTX *, size_t)
FORWARD(SSL, long, SSL_ctrl, 0, SSL *, int, long, void *)
FORWARD(SSL, int, SSL_do_handshake, -1, SSL *)
FORWARD(SSL, int, SSL_export_keying_material, 0, SSL *, unsigned char *, size_t, const char *, size_t, const unsigned char *, size_t, int)
FORWARD(SSL, void, SSL_free, 0, SSL *)
FORWARD(SSL, int, SSL_has_pending, 0, const SSL *)
FORWARD(SSL, int, SSL_key_update, 0, SSL *, int)
FORWARD(SSL, SSL *, SSL_new, NULL, SSL_CTX *)
FORWARD(SSL, int, SSL_read_ex, 0, SSL *, void *, size_t, size_t *)
FORWARD(SSL, void, SSL_set_accept_state, 0, SSL *)
FORWARD(SSL, void, SSL_set_bio, 0, SSL *, BIO *, BIO *)
FORWARD(SSL, void, SSL_set_connect_state, 0, SSL *)
FORWARD(SSL, void, SSL_set_msg_callback, 0, SSL *, message_watcher *)
FORWARD(SSL, void, SSL_set_shutdown, 0, SSL *, int)
FORWARD(SSL, int, SSL_write_ex, 0, SSL *, const void *, size_t, size_t *)
/* clang-format on */
