#include "daemon/persist/recovery/loader.h"

#include <stdlib.h>

/* Workers own ranges of the hash, so each file's keys go to a run of today's workers. */
static uint32_t first_heir(const struct source *source, uint32_t workers)
{
    return source->workers == 0 ? 0 : source->id.worker * workers / source->workers;
}

static bool inherits(const struct loader *loader, const struct source *source)
{
    const struct replay *replay = &loader->replay;

    return source->workers == 0 ||
           (replay->worker >= first_heir(source, replay->workers) &&
            replay->worker * source->workers < (source->id.worker + 1) * replay->workers);
}

/* Several workers may read one file, and one of them speaks for it. */
static bool speaks_for(const struct loader *loader, const struct source *source)
{
    return loader->replay.worker == first_heir(source, loader->replay.workers);
}

void loader_add_sizes(const struct loader *loader, uint64_t *to_read, uint64_t *of_files)
{
    for (size_t i = 0; i < loader->source_count; i++) {
        const struct source *source = &loader->sources[i];
        struct reader reader;
        struct error ignored;

        if (inherits(loader, source) &&
            reader_open(&reader, loader->disk, source->id, &ignored) == STATUS_OK) {
            *to_read += reader.size;
            *of_files += speaks_for(loader, source) ? reader.size : 0;
            reader_close(&reader);
        }
    }
}

static enum status open_file(struct loader *loader, const struct source *source, struct error *err)
{
    loader->survey = (struct survey){
        .source = source, .salvage = loader->salvage, .quiet = !speaks_for(loader, source)};
    loader->in_file = true;

    enum status status = survey_open(&loader->survey, loader->disk, err);
    if (status != STATUS_OK || loader->survey.done)
        return status;
    return replay_open_file(&loader->replay, &loader->survey, err);
}

static void close_file(struct loader *loader)
{
    struct survey *survey = &loader->survey;

    if (survey->source->size == SOURCE_OPEN_ENDED)
        loader->journal_size = survey->offset;
    loader->damaged |= survey->damaged;
    loader->in_file = false;
    survey_close(survey);
}

static enum status survey_more(struct loader *loader, struct error *err)
{
    if (loader->stretch_count == loader->stretch_capacity) {
        size_t capacity = 2 * loader->stretch_capacity + 1;
        struct file_stretch *stretches = realloc(loader->stretches, capacity * sizeof *stretches);

        if (!stretches)
            return FAIL(err, STATUS_NO_MEMORY, "no memory to load storage.dir; free some");
        loader->stretches = stretches;
        loader->stretch_capacity = capacity;
    }

    struct file_stretch *stretch = &loader->stretches[loader->stretch_count];
    enum status status = survey_next(&loader->survey, stretch, err);

    /* Half of a byte's work is to verify it, and half to load it. */
    loader->done_bytes += stretch->span / 2;
    loader->stretch_count += stretch->size > 0;
    return status;
}

static enum status step_in_file(struct loader *loader, struct error *err)
{
    /* A snapshot has each key once, so it need not wait to be loaded from its end. */
    bool may_load = loader->survey.done || loader->survey.source->id.kind == FILE_SNAPSHOT;

    if (loader->replay.change_count > 0)
        return replay_apply(&loader->replay, err);
    if (may_load && loader->stretch_count > 0) {
        struct file_stretch stretch = loader->stretches[--loader->stretch_count];

        loader->done_bytes += stretch.span / 2;
        return replay_read(&loader->replay, stretch, err);
    }
    if (!loader->survey.done)
        return survey_more(loader, err);
    close_file(loader);
    return STATUS_OK;
}

enum status loader_step(struct loader *loader, bool *done, struct error *err)
{
    enum status status = STATUS_OK;

    *done = !loader->in_file && loader->next_source == loader->source_count;
    if (loader->in_file) {
        status = step_in_file(loader, err);
    } else if (*done) {
        loader_close(loader);
    } else {
        const struct source *source = &loader->sources[loader->next_source++];

        if (inherits(loader, source))
            status = open_file(loader, source, err);
    }
    return status;
}

void loader_close(struct loader *loader)
{
    survey_close(&loader->survey);
    replay_close(&loader->replay);
    free(loader->stretches);
    loader->stretches = NULL;
}
