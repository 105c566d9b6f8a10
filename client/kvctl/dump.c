/* Writing the whole store out, a batch of keys at a time. */
#include <stdlib.h>
#include <unistd.h>

#include "client/kvctl/dump_format.h"
#include "client/kvctl/listing.h"
#include "client/kvctl/nodes.h"
#include "client/kvctl/output.h"
#include "client/kvctl/request.h"
#include "proto/base/clock.h"

enum {
    BATCH_KEYS = 1024,
    SMALL_VALUE = 4096,    /* what the first get of each key has room for */
    LARGE_BATCH = 32 << 20 /* the bytes of larger values in memory at once, unless one is more */
};

struct dumping {
    struct listing listing;
    struct request *request;
    struct dump_writer writer;
    bool begun; /* the header is written */
    struct progress progress;
    kvd_op ops[BATCH_KEYS];
    struct dump_record records[BATCH_KEYS];
    uint8_t keys[BATCH_KEYS][KVD_MAX_KEY_SIZE];
    uint8_t values[BATCH_KEYS][SMALL_VALUE];
};

/* Runs gets and writes what they found. A key that has gone since the scan is left out. */
static bool fetch_and_write(struct dumping *dumping, kvd_op *ops, size_t count)
{
    size_t found = 0;

    kvd_batch(dumping->request->client, ops, count);
    for (kvd_op *op = ops; op < ops + count; op++) {
        /* After a failover the library may not repeat a batch's get, but does repeat a lone one. */
        if (op->status == KVD_UNAVAILABLE && nodes_are_managed(dumping->request->client))
            kvd_batch(dumping->request->client, op, 1);
        if (op->status == KVD_NOT_FOUND || op->status == KVD_BUFFER_TOO_SMALL)
            continue;
        if (request_outcome(dumping->request, op) != EXIT_OK)
            return false;
        dumping->records[found++] = (struct dump_record){bytes_of(op->key, op->key_size),
                                                         bytes_of(op->value, op->value_size),
                                                         op->user_flags, op->expires_at_ms};
        dumping->progress.bytes += op->key_size + op->value_size;
    }
    dumping->progress.keys += found;
    progress_show(&dumping->progress);
    return dump_write_records(&dumping->writer, dumping->records, found);
}

/* Gets again, with memory from the library, the values that the first gets had no room for. */
static bool dump_large_values(struct dumping *dumping, size_t count)
{
    kvd_op *ops = dumping->ops;
    bool written = true;

    for (size_t next = 0; next < count && written;) {
        size_t taken = 0;

        for (size_t bytes = 0; next < count; next++) {
            if (ops[next].status != KVD_BUFFER_TOO_SMALL)
                continue;
            bytes += ops[next].value_size;
            if (taken > 0 && bytes > LARGE_BATCH)
                break;
            ops[taken++] = (kvd_op){.type = KVD_GET,
                                    .flags = KVD_DETAILS | KVD_ALLOCATE,
                                    .key = ops[next].key,
                                    .key_size = ops[next].key_size};
        }
        written = fetch_and_write(dumping, ops, taken);
        for (size_t i = 0; i < taken; i++)
            if (ops[i].status == KVD_OK)
                kvd_free(ops[i].value);
    }
    return written;
}

/* Makes a get of each of the next keys. Returns the scan's last status. */
static kvd_status take_keys(struct dumping *dumping, kvd_scan *scan, size_t *count)
{
    for (*count = 0; *count < BATCH_KEYS; ++*count) {
        kvd_key key;
        kvd_status status = kvd_scan_next(scan, &key);

        if (status != KVD_OK)
            return status;
        dumping->ops[*count] = (kvd_op){.type = KVD_GET,
                                        .flags = KVD_DETAILS,
                                        .key = memcpy(dumping->keys[*count], key.data, key.size),
                                        .key_size = key.size,
                                        .value = dumping->values[*count],
                                        .size = SMALL_VALUE};
    }
    return KVD_OK;
}

static bool dump_node(struct listing *listing, kvd_scan *scan)
{
    struct dumping *dumping = CONTAINER_OF(listing, struct dumping, listing);

    if (!dumping->begun && !dump_write_header(&dumping->writer, clock_unix_ms()))
        return false;
    dumping->begun = true;
    for (kvd_status status = KVD_OK; status == KVD_OK;) {
        size_t count;

        status = take_keys(dumping, scan, &count);
        if (status != KVD_OK && status != KVD_NOT_FOUND) {
            report("%s", kvd_last_error());
            return false;
        }
        if (!fetch_and_write(dumping, dumping->ops, count) || !dump_large_values(dumping, count))
            return false;
    }
    return true;
}

int command_dump(struct request *request)
{
    if (isatty(STDOUT_FILENO)) {
        report("a dump is binary, and standard output is a terminal; run kvctl dump >FILE");
        return EXIT_USAGE;
    }
    int status = request_connect(request);
    if (status != EXIT_OK)
        return status;
    struct dumping *dumping = calloc(1, sizeof *dumping);
    if (!dumping) {
        report("out of memory for a dump");
        return EXIT_FAILED;
    }

    dumping->listing = (struct listing){.result = "dump", .take = dump_node};
    dumping->request = request;
    dumping->writer.write = output_bytes;
    dumping->progress = progress_start("dumped", request->options[OPTION_QUIET]);
    status = listing_run(request, &dumping->listing);
    /* Only a whole dump gets its end, so that no other can pass for one. */
    if (status == EXIT_OK && !dump_write_end(&dumping->writer))
        status = EXIT_FAILED;
    if (dumping->begun && !output_sync())
        status = EXIT_FAILED;
    if (status == EXIT_OK)
        progress_finish(&dumping->progress);
    else if (dumping->begun)
        report(
            "load will store the keys that this dump has, and then fail because it is incomplete");
    free(dumping);
    return status;
}
