/* The keys that stand out: the most used, and the largest. */
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#include "client/kvctl/listing.h"
#include "client/kvctl/nodes.h"
#include "client/kvctl/output.h"
#include "client/kvctl/request.h"
#include "proto/base/clock.h"
#include "proto/base/units.h"
#include "proto/placement/member_set.h"

enum { DEFAULT_PLACES = 10, MOST_PLACES = 1000, DEFAULT_DURATION_MS = 3000 };
enum { MOST_TALLIED = 1 << 18, STATS_A_BATCH = 256 };

struct place {
    double score;
    char key[KEY_TEXT_SIZE];
};

/* The highest scores so far, highest first. */
struct ranking {
    size_t most;
    size_t count;
    struct place places[MOST_PLACES];
};

static bool ranking_open(const struct request *request, struct ranking *ranking)
{
    const char *given = request->options[OPTION_COUNT];
    int64_t most = DEFAULT_PLACES;

    if (given && !request_parse_signed("--count", given, &most))
        return false;
    ranking->most = (size_t)most;
    if (most < 1 || most > MOST_PLACES)
        report("--count: give 1 to %d", MOST_PLACES);
    return most >= 1 && most <= MOST_PLACES;
}

static bool ranking_wants(const struct ranking *ranking, double score)
{
    return ranking->count < ranking->most || score > ranking->places[ranking->count - 1].score;
}

/* Call it only if ranking_wants() the score. It ignores a key that a scan has given before. */
static void ranking_add(struct ranking *ranking, const char *key, double score)
{
    for (size_t i = 0; i < ranking->count; i++)
        if (strcmp(ranking->places[i].key, key) == 0)
            return;

    size_t at = ranking->count < ranking->most ? ranking->count++ : ranking->count - 1;
    for (; at > 0 && ranking->places[at - 1].score < score; at--)
        ranking->places[at] = ranking->places[at - 1];
    ranking->places[at].score = score;
    snprintf(ranking->places[at].key, KEY_TEXT_SIZE, "%s", key);
}

struct tally {
    json_t *uses; /* by escaped key */
    double total;
};

/* Bounds the tally. Among so many keys, one with at most twice the mean is far from the top. */
static void forget_rare_keys(struct tally *tally)
{
    double mean = tally->total / MOST_TALLIED;

    for (void *at = json_object_iter(tally->uses), *next; at; at = next) {
        next = json_object_iter_next(tally->uses, at);
        if (json_real_value(json_object_iter_value(at)) <= 2 * mean)
            json_object_del(tally->uses, json_object_iter_key(at));
    }
}

static void take_sample(void *context, const void *key, size_t key_size, double weight)
{
    struct tally *tally = context;
    char text[KEY_TEXT_SIZE];
    json_t *uses = json_object_get(tally->uses, key_text(text, bytes_of(key, key_size)));

    tally->total += weight;
    if (uses)
        json_real_set(uses, json_real_value(uses) + weight);
    else
        json_object_set_new(tally->uses, text, json_real(weight));
    if (json_object_size(tally->uses) > MOST_TALLIED)
        forget_rare_keys(tally);
}

/* Asks each node once. One that has failed is left out, since it may take a whole timeout. */
static int sample_nodes(kvd_client *client, const struct node_choice *choice, struct bytes prefix,
                        member_set *failed, struct tally *tally)
{
    for (size_t node = choice->first; node < MIN(choice->first + choice->count, MOST_MEMBERS);
         node++) {
        if (!member_has(failed, (uint32_t)node) &&
            kvd_node_sample(client, node, prefix.data, prefix.size, take_sample, tally) != KVD_OK) {
            request_failed("the figures leave out a node");
            member_add(failed, (uint32_t)node);
        }
    }
    return member_any(failed) ? EXIT_FAILED : EXIT_OK;
}

static bool print_hot(const struct request *request, const struct ranking *ranking, double total,
                      double seconds)
{
    json_t *list = request->options[OPTION_JSON] ? json_array() : NULL;

    if (!request->options[OPTION_JSON] && ranking->count > 0)
        printf("%12s  %6s  %s\n", "OPS/S", "SHARE", "KEY");
    for (const struct place *at = ranking->places; at < ranking->places + ranking->count; at++) {
        if (request->options[OPTION_JSON])
            json_array_append_new(list, json_pack("{ss sf sf}", "key", at->key, "ops_per_s",
                                                  at->score / seconds, "share", at->score / total));
        else
            printf("%12.1f  %5.1f%%  %s\n", at->score / seconds, 100 * at->score / total, at->key);
    }
    return !request->options[OPTION_JSON] || output_json(list);
}

int command_hot(struct request *request)
{
    static struct ranking ranking;
    const char *duration = request->options[OPTION_DURATION];
    uint64_t duration_ms = DEFAULT_DURATION_MS;
    struct node_choice choice;
    struct bytes prefix;

    if (!request_prefix(request, &prefix) || !ranking_open(request, &ranking) ||
        (duration && !request_parse_time("--duration", duration, &duration_ms)))
        return EXIT_USAGE;
    int status = request_connect(request);
    if (status != EXIT_OK)
        return status;
    if (!nodes_choose(request, &choice))
        return EXIT_USAGE;

    struct tally tally = {.uses = json_object()};
    member_set failed = NO_MEMBERS;
    sample_nodes(request->client, &choice, prefix, &failed, &tally);
    uint64_t start_ns = clock_now_ns();
    do {
        nanosleep(&(struct timespec){.tv_nsec = NS_PER_MS}, NULL);
        status = sample_nodes(request->client, &choice, prefix, &failed, &tally);
    } while ((clock_now_ns() - start_ns) / NS_PER_MS < duration_ms &&
             member_total(&failed) < choice.count);
    double seconds = (double)(clock_now_ns() - start_ns) / NS_PER_S;

    for (void *at = json_object_iter(tally.uses); at; at = json_object_iter_next(tally.uses, at)) {
        double uses = json_real_value(json_object_iter_value(at));
        if (ranking_wants(&ranking, uses))
            ranking_add(&ranking, json_object_iter_key(at), uses);
    }
    json_decref(tally.uses);
    if (ranking.count == 0 && status == EXIT_OK && !request->options[OPTION_QUIET])
        report("no key was used in %.1f s; to watch for longer, give --duration", seconds);
    return print_hot(request, &ranking, tally.total, seconds) ? status : EXIT_FAILED;
}

struct weighing {
    struct listing listing;
    kvd_client *client;
    struct progress progress;
    struct ranking ranking;
    size_t count;
    kvd_op stats[STATS_A_BATCH];
    uint8_t keys[STATS_A_BATCH][WIRE_MAX_KEY];
};

/* A stat is no use of its key, so this changes nothing that a cache would evict. */
static bool weigh_batch(struct weighing *weighing)
{
    size_t count = weighing->count;

    weighing->count = 0;
    if (kvd_batch(weighing->client, weighing->stats, count) != KVD_OK) {
        request_failed("cannot read the sizes");
        return false;
    }
    for (const kvd_op *op = weighing->stats; op < weighing->stats + count; op++) {
        if (op->status != KVD_OK)
            continue;
        weighing->progress.keys++;
        weighing->progress.bytes += op->value_size;
        if (ranking_wants(&weighing->ranking, (double)op->value_size))
            ranking_add(&weighing->ranking, KEY_TEXT(bytes_of(op->key, op->key_size)),
                        (double)op->value_size);
    }
    progress_show(&weighing->progress);
    return true;
}

static bool weigh_keys(struct listing *listing, kvd_scan *scan)
{
    struct weighing *weighing = CONTAINER_OF(listing, struct weighing, listing);
    kvd_status status;
    kvd_key key;

    while ((status = kvd_scan_next(scan, &key)) == KVD_OK) {
        weighing->stats[weighing->count] =
            (kvd_op){.type = KVD_STAT,
                     .key = memcpy(weighing->keys[weighing->count], key.data, key.size),
                     .key_size = key.size};
        if (++weighing->count == STATS_A_BATCH && !weigh_batch(weighing))
            return false;
    }
    if (status != KVD_NOT_FOUND)
        report("%s", kvd_last_error());
    return weigh_batch(weighing) && status == KVD_NOT_FOUND;
}

static bool print_big(const struct request *request, const struct ranking *ranking)
{
    json_t *list = request->options[OPTION_JSON] ? json_array() : NULL;
    char size[UNITS_TEXT_SIZE];

    if (!request->options[OPTION_JSON] && ranking->count > 0)
        printf("%10s  %s\n", "SIZE", "KEY");
    for (const struct place *at = ranking->places; at < ranking->places + ranking->count; at++) {
        if (request->options[OPTION_JSON])
            json_array_append_new(
                list, json_pack("{ss sI}", "key", at->key, "size", (json_int_t)at->score));
        else
            printf("%10s  %s\n", units_format_bytes(size, (uint64_t)at->score), at->key);
    }
    return !request->options[OPTION_JSON] || output_json(list);
}

int command_big(struct request *request)
{
    static struct weighing weighing;

    weighing.listing = (struct listing){.result = "ranking", .take = weigh_keys};
    if (!request_prefix(request, &weighing.listing.prefix) ||
        !ranking_open(request, &weighing.ranking))
        return EXIT_USAGE;
    int status = request_connect(request);
    if (status != EXIT_OK)
        return status;

    weighing.client = request->client;
    weighing.progress = progress_start("looked at", request->options[OPTION_QUIET]);
    status = listing_run(request, &weighing.listing);
    if (status == EXIT_USAGE)
        return status;
    progress_finish(&weighing.progress);
    return print_big(request, &weighing.ranking) ? status : EXIT_FAILED;
}
