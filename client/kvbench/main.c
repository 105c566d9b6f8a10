/* kvbench: stores keys, then measures. */
#include <stdlib.h>

#include "client/kvbench/figure.h"
#include "client/kvbench/report.h"

enum { EXIT_FAULTS = 1, EXIT_USAGE = 2, EXIT_CANNOT_RUN = 3 };
enum { SWEEP_FACTOR = 4, JSON_DIGITS = 9, KEY_OVERHEAD = 32 };

struct bench {
    struct options options;
    struct runner_pool pool;
    struct result total;
    struct result parts[2];
    json_t *extras; /* what the JSON has besides the total */
    bool reportable;
};

static void advise_on_full_store(const struct options *o)
{
    uint64_t each = o->key_size + (o->value_min + o->value_max) / 2 + KEY_OVERHEAD;

    fprintf(stderr,
            "kvbench: the store is full, and %s keys need about %s. Lower --keys or --value-size, "
            "start kvd with a larger -o memory=SIZE, or remove old keys with kvctl clear\n",
            COUNT_TEXT(o->keys), BYTES_TEXT(o->keys * each));
}

/* Loading and deleting are not measured, and their first error ends the run. */
static enum status prepare(struct bench *b, enum phase phase, struct error *err)
{
    struct result *result = &b->parts[0];

    if (runner_pool_run(&b->pool, phase, result, err) != STATUS_OK)
        return err->status;
    if (result->errors == 0)
        return STATUS_OK;
    *err = result->first_error;
    if (b->total.errors == 0)
        b->total.first_error = *err;
    b->total.errors += result->errors;
    b->reportable = true;
    error_prefix(err, "cannot %s the keys", phase == PHASE_LOAD ? "store" : "delete");
    return err->status;
}

static enum status measure(struct bench *b, struct result *result, struct error *err)
{
    memset(result, 0, sizeof *result);
    if (!was_interrupted() && runner_pool_run(&b->pool, PHASE_MEASURE, result, err) != STATUS_OK)
        return err->status;
    result_merge(&b->total, result);
    b->total.elapsed_ns += result->elapsed_ns;
    b->reportable = true;
    return STATUS_OK;
}

static enum status run_once(struct bench *b, struct error *err)
{
    if (b->options.load && prepare(b, PHASE_LOAD, err) != STATUS_OK)
        return err->status;
    if (measure(b, &b->parts[0], err) != STATUS_OK)
        return err->status;
    json_object_set_new(b->extras, "settings", report_json_settings(&b->pool.plan.options));
    if (!b->options.json)
        report_summary(&b->pool, &b->total);
    return STATUS_OK;
}

static enum status run_sweep_step(struct bench *b, struct error *err)
{
    struct options *step = &b->pool.plan.options;
    struct result *get = &b->parts[0];
    struct result *put = &b->parts[1];

    if (prepare(b, PHASE_LOAD, err) != STATUS_OK)
        return err->status;
    step->reads = 100;
    if (measure(b, get, err) != STATUS_OK)
        return err->status;
    step->reads = 0;
    if (measure(b, put, err) != STATUS_OK)
        return err->status;

    json_t *rows = json_object_get(b->extras, "sweep");
    if (!b->options.json && json_array_size(rows) == 0)
        report_sweep_heading(&b->pool);
    if (!b->options.json)
        report_sweep_row(step->value_max, get, put);
    json_array_append_new(
        rows, json_pack("{sI so so so}", "value_size", (json_int_t)step->value_max, "settings",
                        report_json_settings(step), "get", report_json(b->pool.transport, get),
                        "put", report_json(b->pool.transport, put)));
    return STATUS_OK;
}

/* Deletes the keys after a run that ended with this status, and returns the first failure. */
static enum status clean_up(struct bench *b, enum status status, struct error *err)
{
    struct error second;

    /* A sweep always deletes after a step, since the next size needs the room. */
    if (status == STATUS_OK && (b->options.clean || b->options.sweep))
        return prepare(b, PHASE_DELETE, err);
    if (b->options.clean && prepare(b, PHASE_DELETE, &second) != STATUS_OK)
        fprintf(stderr, "kvbench: %s\n", second.text);
    return status;
}

static enum status with_pool(struct bench *b, struct options options,
                             enum status (*run)(struct bench *, struct error *), struct error *err)
{
    if (options_fit(&options, err) != STATUS_OK)
        return err->status;
    enum status status = runner_pool_open(&b->pool, &options, err);
    if (status == STATUS_OK)
        status = clean_up(b, run(b, err), err);
    runner_pool_close(&b->pool);
    return status;
}

static enum status run_sweep(struct bench *b, struct error *err)
{
    struct options step = b->options;
    uint64_t size = b->options.value_min;

    json_object_set_new(b->extras, "sweep", json_array());
    for (;;) {
        step.value_min = step.value_max = size;
        if (with_pool(b, step, run_sweep_step, err) != STATUS_OK)
            return err->status;
        if (size == b->options.value_max || was_interrupted())
            return STATUS_OK;
        size = MIN(MAX(size * SWEEP_FACTOR, 1), b->options.value_max);
    }
}

static void print_json(const struct bench *b)
{
    json_t *object = report_json(b->pool.transport, &b->total);

    json_object_update(object, b->extras);
    json_dumpf(object, stdout, JSON_REAL_PRECISION(JSON_DIGITS));
    putchar('\n');
    json_decref(object);
}

static int explain_faults(const struct result *total)
{
    if (total->errors > 0)
        fprintf(stderr, "kvbench: %s operations failed. The first: %s\n", COUNT_TEXT(total->errors),
                total->first_error.text);
    if (total->unknown > 0)
        fprintf(stderr,
                "kvbench: %s writes were in flight when a node failed, and may or may not have "
                "taken effect\n",
                COUNT_TEXT(total->unknown));
    if (total->wrong > 0)
        fprintf(stderr, "kvbench: %s values were wrong. The first: %s\n", COUNT_TEXT(total->wrong),
                total->first_wrong.text);
    return total->errors + total->unknown + total->wrong > 0 ? EXIT_FAULTS : EXIT_SUCCESS;
}

static int run(struct bench *b)
{
    struct error err;

    catch_interrupts();
    b->extras = json_object();
    enum status status =
        b->options.sweep ? run_sweep(b, &err) : with_pool(b, b->options, run_once, &err);
    if (b->options.json && b->reportable)
        print_json(b);
    json_decref(b->extras);
    fflush(stdout);
    if (status == STATUS_OK)
        return explain_faults(&b->total);

    fprintf(stderr, "kvbench: %s\n", err.text);
    if (status == STATUS_FULL)
        advise_on_full_store(&b->pool.plan.options);
    return status == STATUS_INVALID ? EXIT_USAGE : EXIT_CANNOT_RUN;
}

int main(int argc, char **argv)
{
    static struct bench bench;
    struct error err;
    int exit_status = EXIT_SUCCESS;

    if (options_parse(argc, argv, &bench.options, &err) != STATUS_OK) {
        fprintf(stderr, "kvbench: %s\nkvbench --help lists the options.\n", err.text);
        return EXIT_USAGE;
    }
    if (bench.options.action == ACTION_HELP)
        fputs(options_help, stdout);
    else if (bench.options.action == ACTION_VERSION)
        printf("kvbench %s\n", kvd_version());
    else
        exit_status = run(&bench);

    if (fflush(stdout) != 0 || ferror(stdout)) {
        fputs("kvbench: cannot write the results to standard output\n", stderr);
        return EXIT_CANNOT_RUN;
    }
    return exit_status;
}
