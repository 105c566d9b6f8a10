#include "client/lib/link/wait.h"

#include <errno.h>
#include <poll.h>
#include <pthread.h>
#include <signal.h>

#include "proto/base/clock.h"

const char *dial_remedy(const struct dial *dial, const char *advice)
{
    return dial->address_is_right ? "start it, or if it is running see its log" : advice;
}

enum status dial_timed_out(struct error *err)
{
    return FAIL(err, STATUS_UNAVAILABLE,
                "no answer in time; check that kvd runs there, or allow a longer timeout");
}

struct dial dial_part(const struct dial *dial, uint32_t attempts_left)
{
    struct dial part = *dial;
    uint64_t now_ns = clock_now_ns();

    if (now_ns < dial->deadline_ns)
        part.deadline_ns = now_ns + (dial->deadline_ns - now_ns) / attempts_left;
    return part;
}

enum status dial_start_thread(void *(*run)(void *argument), void *argument, struct error *err)
{
    sigset_t all;
    sigset_t before;
    pthread_t thread;

    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    int code = pthread_create(&thread, NULL, run, argument);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (code != 0)
        return FAIL(err, STATUS_SYSTEM, "cannot start a thread to connect: %s; raise ulimit -u",
                    strerror(code));
    pthread_detach(thread);
    return STATUS_OK;
}

enum status dial_wait(const struct dial *dial, int fd, short events, struct error *err)
{
    for (;;) {
        struct pollfd watched[] = {{.fd = fd, .events = events},
                                   {.fd = dial->cancel_fd, .events = POLLIN}};
        int wait_ms = clock_wait_ms(clock_now_ns(), dial->deadline_ns);
        if (wait_ms == 0)
            return dial_timed_out(err);
        if (poll(watched, COUNT_OF(watched), wait_ms) < 0 && errno != EINTR)
            return FAIL(err, STATUS_SYSTEM, "cannot wait for the server: %m");
        if (watched[1].revents)
            return FAIL(err, STATUS_UNAVAILABLE, "the attempt to connect was given up");
        if (watched[0].revents)
            return STATUS_OK;
    }
}

enum status dial_wait_for_link(const struct dial *dial, const struct link *link, struct error *err)
{
    return dial_wait(dial, link->fd, link->blocked ? POLLIN | POLLOUT : POLLIN, err);
}

enum status link_take_control(struct link *link, struct bytes *message, struct error *err)
{
    struct control refusal;
    enum status status = link->ops->arm ? link->ops->arm(link, err) : STATUS_OK;

    if (status == STATUS_OK)
        status = link->ops->receive(link, true, err);
    if (status == STATUS_OK)
        status = link->ops->receive_control(link, message, err);
    if (status != STATUS_OK || !control_decode(*message, &refusal) ||
        refusal.type != CONTROL_REFUSAL)
        return status;
    *err = refusal.refusal;
    return err->status;
}
