#include "daemon/replicate/orders.h"

#include <stdlib.h>

struct exchange *exchange_open(uint32_t workers)
{
    size_t size =
        ROUND_UP(sizeof(struct exchange) + workers * sizeof(struct exchange_box), CACHE_LINE);
    struct exchange *exchange = aligned_alloc(CACHE_LINE, size);

    if (exchange) {
        memset(exchange, 0, size);
        pthread_mutex_init(&exchange->lock, NULL);
        exchange->workers = workers;
    }
    return exchange;
}

void exchange_close(struct exchange *exchange)
{
    if (!exchange)
        return;
    view_release(exchange->orders.view);
    pthread_mutex_destroy(&exchange->lock);
    free(exchange);
}

struct view *view_make(const struct slot_map *map)
{
    struct view *view = calloc(1, sizeof *view);

    if (view && !(view->map = slot_map_clone(map))) {
        free(view);
        return NULL;
    }
    if (view)
        atomic_init(&view->references, 1);
    return view;
}

static void retain(struct view *view)
{
    if (view)
        atomic_fetch_add(&view->references, 1);
}

void view_release(struct view *view)
{
    if (view && atomic_fetch_sub(&view->references, 1) == 1) {
        free(view->map);
        free(view);
    }
}

void orders_copy(struct orders *to, const struct orders *from)
{
    to->view = from->view;
    if (from->view)
        memcpy(to->members, from->members, from->view->map->member_count * sizeof *to->members);
}

uint64_t exchange_give(struct exchange *exchange, const struct orders *orders)
{
    retain(orders->view);
    pthread_mutex_lock(&exchange->lock);
    struct view *old = exchange->orders.view;

    orders_copy(&exchange->orders, orders);
    uint64_t version = atomic_fetch_add(&exchange->version, 1) + 1;
    pthread_mutex_unlock(&exchange->lock);
    view_release(old);
    return version;
}

uint64_t exchange_read(struct exchange *exchange, struct report *all)
{
    pthread_mutex_lock(&exchange->lock);
    uint64_t version = exchange->boxes[0].version;

    *all = exchange->boxes[0].report;
    for (uint32_t i = 1; i < exchange->workers; i++) {
        const struct report *report = &exchange->boxes[i].report;

        version = MIN(version, exchange->boxes[i].version);
        all->view_serial = MIN(all->view_serial, report->view_serial);
        all->epoch = MIN(all->epoch, report->epoch);
        all->emptied_epoch = MIN(all->emptied_epoch, report->emptied_epoch);
        all->drained &= report->drained;
        all->wants_room |= report->wants_room;
        member_add_all(&all->doubted, report->doubted);
        member_add_all(&all->stuck, report->stuck);
        member_add_all(&all->spoilt, report->spoilt);
        for (size_t word = 0; word < COUNT_OF(all->learnt.words); word++)
            all->learnt.words[word] &= report->learnt.words[word];
    }
    pthread_mutex_unlock(&exchange->lock);
    return version;
}

bool exchange_take(struct exchange *exchange, uint32_t worker, uint64_t *version,
                   struct orders *orders)
{
    if (atomic_load_explicit(&exchange->version, memory_order_relaxed) == *version ||
        pthread_mutex_trylock(&exchange->lock) != 0)
        return false;
    orders_copy(orders, &exchange->orders);
    retain(orders->view);
    *version = exchange->boxes[worker].version = atomic_load(&exchange->version);
    pthread_mutex_unlock(&exchange->lock);
    return true;
}

bool exchange_report(struct exchange *exchange, uint32_t worker, const struct report *report)
{
    if (pthread_mutex_trylock(&exchange->lock) != 0)
        return false;
    exchange->boxes[worker].report = *report;
    pthread_mutex_unlock(&exchange->lock);
    return true;
}
