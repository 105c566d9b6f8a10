/* Dialling blocks, in the resolver, memcached and the drivers, so it gets a short-lived thread. */
#include <stdlib.h>
#include <unistd.h>

#include "client/lib/dial/private.h"
#include "client/lib/link/wait.h"
#include "proto/auth/keyring.h"

enum { OURS, THREADS };

struct dialer {
    struct target target;
    struct credentials credentials;
    uint64_t deadline_ns;
    bool reads_members;       /* from the registry at the target's address, in place of a dial */
    struct handshake stepped; /* in an environment, where there is no thread */
    int ends[2]; /* of a socket pair: shutting it down tells either side to stop waiting */
    atomic_int references;
    atomic_bool done;
    enum status status;
    struct dialed connection;
    struct error error;
};

static void destroy(struct dialer *dialer)
{
    for (int i = OURS; i <= THREADS; i++)
        if (dialer->ends[i] >= 0)
            close(dialer->ends[i]);
    explicit_bzero(&dialer->credentials, sizeof dialer->credentials);
    explicit_bzero(&dialer->connection.new_secret, sizeof dialer->connection.new_secret);
    free(dialer);
}

static void leave(struct dialer *dialer, int end)
{
    if (dialer->ends[end] >= 0)
        shutdown(dialer->ends[end], SHUT_RDWR);
    if (atomic_fetch_sub(&dialer->references, 1) > 1)
        return;
    if (dialer->status == STATUS_OK && dialer->connection.link)
        dialer->connection.link->ops->close(dialer->connection.link, false);
    destroy(dialer);
}

static enum status attempt(struct dialer *dialer)
{
    if (dialer->reads_members)
        return dial_read_members(&dialer->target.address, &dialer->credentials,
                                 &dialer->connection.welcome.members, &dialer->error);
    return dial_now(NULL, &dialer->target, &dialer->credentials, dialer->deadline_ns,
                    dialer->ends[THREADS], &dialer->connection, &dialer->error);
}

/* Returns whether the secret's file now holds another secret, which then replaces the old one. */
static bool read_secret_again(struct credentials *credentials)
{
    struct secret secret;
    struct error ignored; /* the refusal tells more */
    bool changed = credentials->secret_file[0] &&
                   secret_from_file(&secret, credentials->secret_file, &ignored) == STATUS_OK &&
                   !secret_equal(&secret, &credentials->secrets.first);

    if (changed)
        credentials->secrets.first = secret;
    explicit_bzero(&secret, sizeof secret);
    return changed;
}

static void *run(void *argument)
{
    struct dialer *dialer = argument;

    /* The old secret goes first, because its file may be changed before the nodes restart. */
    dialer->status = attempt(dialer);
    if (dialer->status == STATUS_DENIED && read_secret_again(&dialer->credentials) &&
        (dialer->status = attempt(dialer)) != STATUS_DENIED)
        dialer->connection.new_secret = dialer->credentials.secrets.first;
    dialer->connection.ended_ns = clock_now_ns();
    atomic_store(&dialer->done, true);
    leave(dialer, THREADS);
    return NULL;
}

static void take_step(struct dialer *dialer)
{
    enum status status = handshake_step(&dialer->stepped, &dialer->error);

    if (status != STATUS_PENDING) {
        dialer->status = status;
        dialer->connection.ended_ns = environment_now_ns(dialer->stepped.environment);
        atomic_store(&dialer->done, true);
    }
}

static enum status start_steps(struct environment *environment, struct dialer *dialer,
                               struct error *err)
{
    dialer->stepped = handshake_for(environment, &dialer->target, &dialer->credentials,
                                    dialer->deadline_ns, -1, &dialer->connection);
    dialer->connection.published = dialer->target.last_seen;
    enum status status =
        environment->dial(environment, &dialer->target, &dialer->connection.link, err);
    if (status == STATUS_OK)
        take_step(dialer);
    return status;
}

static enum status start_thread(struct dialer *dialer, struct error *err)
{
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, dialer->ends) != 0)
        return FAIL(err, STATUS_SYSTEM, "cannot make a socket: %m; raise ulimit -n");
    dialer->references = 2;
    return dial_start_thread(run, dialer, err);
}

/* `plan` has the target, the credentials and what is to be done with them. It is wiped. */
static enum status start(struct environment *environment, struct dialer *plan,
                         struct dialer **result, int *fd, struct error *err)
{
    struct dialer *dialer = malloc(sizeof *dialer);

    if (dialer)
        memcpy(dialer, plan, sizeof *dialer);
    explicit_bzero(&plan->credentials, sizeof plan->credentials);
    if (!dialer)
        return FAIL(err, STATUS_NO_MEMORY, "out of memory to connect");

    if (dialer->credentials.keyring)
        dialer->credentials.secrets = keyring_read(dialer->credentials.keyring);
    dialer->ends[OURS] = dialer->ends[THREADS] = -1;
    dialer->references = 1;
    enum status status =
        environment ? start_steps(environment, dialer, err) : start_thread(dialer, err);
    if (status != STATUS_OK) {
        destroy(dialer);
        return status;
    }
    *result = dialer;
    *fd = dialer->ends[OURS];
    return STATUS_OK;
}

enum status dialer_start(struct environment *environment, const struct target *target,
                         const struct credentials *credentials, uint64_t deadline_ns,
                         struct dialer **result, int *fd, struct error *err)
{
    struct dialer plan = {
        .target = *target, .credentials = *credentials, .deadline_ns = deadline_ns};

    return start(environment, &plan, result, fd, err);
}

enum status dialer_start_lookup(const struct address *registry,
                                const struct credentials *credentials, struct dialer **result,
                                int *fd, struct error *err)
{
    struct dialer plan = {
        .target.address = *registry, .credentials = *credentials, .reads_members = true};

    return start(NULL, &plan, result, fd, err);
}

enum status dialer_result(struct dialer *dialer, struct dialed *connection, struct error *err)
{
    if (dialer->stepped.environment && !atomic_load(&dialer->done))
        take_step(dialer);
    if (!atomic_load(&dialer->done))
        return STATUS_PENDING;
    *connection = dialer->connection;
    *err = dialer->error;
    dialer->connection.link = NULL;
    return dialer->status;
}

void dialer_close(struct dialer *dialer, bool forked)
{
    if (!forked) {
        leave(dialer, OURS);
        return;
    }
    /* A child of fork() has no copy of the thread, so a link that is half made cannot be freed. */
    if (atomic_load(&dialer->done) && dialer->status == STATUS_OK && dialer->connection.link)
        dialer->connection.link->ops->close(dialer->connection.link, true);
    destroy(dialer);
}
