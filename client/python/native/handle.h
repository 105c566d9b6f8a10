/* Handle: a kvd_client that any thread may call. It closes when the last reference goes. */
#pragma once

#include "native.h"

#include <pthread.h>

/* Room for a copy of any text that the library reports. */
enum { TEXT_SIZE = 1024 };

struct handle {
    PyObject ob_base;
    kvd_client *client;
    pthread_mutex_t lock;
    PyObject *pending; /* the set of operations that the library borrows */
    pid_t pid;
};

/*
 * Runs a statement with the lock and without the GIL. No Python code runs under the lock, so a
 * finalizer that calls the handle cannot deadlock.
 */
#define EXCLUSIVELY(handle, ...)                                                                   \
    do {                                                                                           \
        PyThreadState *thread = PyEval_SaveThread();                                               \
        pthread_mutex_lock(&(handle)->lock);                                                       \
        __VA_ARGS__;                                                                               \
        pthread_mutex_unlock(&(handle)->lock);                                                     \
        PyEval_RestoreThread(thread);                                                              \
    } while (0)

/* Whether this process is a forked child, which may only close what it inherited. */
bool handle_is_inherited(const struct handle *handle);

/* The methods that look up many keys. Each takes a tuple of keys, and a lease in milliseconds. */
PyObject *handle_lookup_many(struct handle *self, PyObject *args);
PyObject *handle_lookup_prefix(struct handle *self, PyObject *args);

/* The methods that tell of nodes and counters. A node is given by its index. */
PyObject *handle_node_count(struct handle *self, PyObject *args);
PyObject *handle_describe(struct handle *self, PyObject *args);
PyObject *handle_node_of(struct handle *self, PyObject *args);
PyObject *handle_ping(struct handle *self, PyObject *args);
PyObject *handle_node_stats(struct handle *self, PyObject *args);
PyObject *handle_client_stats(struct handle *self, PyObject *args);
PyObject *handle_sessions(struct handle *self, PyObject *args);
PyObject *handle_sample(struct handle *self, PyObject *args);

/* The methods that describe and change a managed cluster. */
PyObject *handle_cluster(struct handle *self, PyObject *args);
PyObject *handle_cluster_remove(struct handle *self, PyObject *args);
PyObject *handle_cluster_remove_dead(struct handle *self, PyObject *args);
PyObject *handle_cluster_set_replicas(struct handle *self, PyObject *args);
PyObject *handle_cluster_set_lease(struct handle *self, PyObject *args);
