#include "daemon/persist/recovery/survey.h"

#include <inttypes.h>

#include "daemon/base/log.h"
#include "daemon/persist/files/directory.h"

/* err holds the message. */
static enum status note_damage(struct survey *survey, struct error *err)
{
    if (!survey->salvage)
        return err->status = STATUS_INVALID;
    if (!survey->quiet)
        log_warning("%s", err->text);
    survey->damaged = true;
    return STATUS_OK;
}

static enum status damage_at(struct survey *survey, uint64_t offset, struct error *err)
{
    directory_damage(survey->reader.disk, survey->reader.name.text, offset, err);
    return note_damage(survey, err);
}

static enum status check_header(struct survey *survey, struct error *err)
{
    const struct source *source = survey->source;
    struct reader *reader = &survey->reader;
    struct file_header header;
    struct bytes bytes;
    enum status status = reader_fetch(reader, 0, FILE_HEADER_SIZE, UINT64_MAX, &bytes, err);

    if (status != STATUS_OK)
        return status;
    status = file_header_parse(bytes.data, &header, err);
    if (status == STATUS_UNSUPPORTED) {
        error_prefix(err, "%s/%s", reader->disk->path, reader->name.text);
        return status;
    }

    reader->salt = source->workers == 0 ? header.salt : source->salt;
    if (status == STATUS_OK && header.salt != reader->salt)
        status = FAIL(err, STATUS_INVALID, "it is not the file that the manifest lists");
    return status == STATUS_OK ? STATUS_OK : damage_at(survey, 0, err);
}

enum status survey_open(struct survey *survey, struct disk *disk, struct error *err)
{
    const struct source *source = survey->source;
    struct reader *reader = &survey->reader;
    enum status status = reader_open(reader, disk, source->id, err);

    survey->done = status != STATUS_OK || reader->size < FILE_HEADER_SIZE;
    if (status == STATUS_NOT_FOUND)
        return note_damage(survey, err);
    if (!survey->done) {
        survey->offset = FILE_HEADER_SIZE;
        status = check_header(survey, err);
    }
    if (status != STATUS_OK || source->size == SOURCE_OPEN_ENDED || source->size == reader->size)
        return status;
    error_set(err, STATUS_INVALID, "it has %" PRIu64 " bytes, and was written with %" PRIu64,
              reader->size, source->size);
    return damage_at(survey, MIN(reader->size, source->size), err);
}

void survey_close(struct survey *survey)
{
    reader_close(&survey->reader);
}

/* What stands at some offset: a whole change or note that ends at `end`, or a fault at `end`. */
struct finding {
    enum record_verdict verdict;
    uint64_t end;
    uint32_t size; /* of the first record, or of the one at fault */
};

static enum status examine(struct reader *reader, uint64_t offset, struct finding *finding,
                           struct error *err)
{
    uint32_t left = 0; /* of a large value */

    finding->end = offset;
    do {
        struct journal_record record;
        enum status status =
            reader_record(reader, finding->end, UINT64_MAX, &record, &finding->verdict, err);

        if (status != STATUS_OK)
            return status;
        if (finding->verdict == RECORD_GOOD &&
            (record.kind == CHANGE_PART
                 ? left == 0 || record.item.size != MIN(left, (uint32_t)CHANGE_PART_SIZE)
                 : left > 0))
            finding->verdict = RECORD_BAD;
        if (finding->verdict != RECORD_GOOD || left == 0)
            finding->size = record.size;
        if (finding->verdict != RECORD_GOOD)
            return STATUS_OK;

        finding->end += record.size;
        if (record.kind == CHANGE_LARGE)
            left = record.item.size;
        else if (record.kind == CHANGE_PART)
            left -= record.item.size;
    } while (left > 0);
    return STATUS_OK;
}

/* Moves *offset to the next record that verifies, or to the file's end. */
static enum status find_record(struct reader *reader, uint64_t *offset,
                               struct journal_record *record, struct error *err)
{
    for (; *offset < reader->size; ++*offset) {
        enum record_verdict verdict;
        enum status status = reader_record(reader, *offset, UINT64_MAX, record, &verdict, err);

        if (status != STATUS_OK || verdict == RECORD_GOOD)
            return status;
    }
    return STATUS_OK;
}

/* A sector that a power loss kept from the disk reads as zeros, from the last write to its end. */
static enum status has_lost_sector(struct reader *reader, const struct finding *fault, bool *lost,
                                   struct error *err)
{
    static const uint8_t zeros[DISK_SECTOR];
    uint64_t end = MIN(fault->end + fault->size, reader->size);

    *lost = false;
    for (uint64_t at = fault->end; at < end && !*lost;) {
        size_t size = MIN(DISK_SECTOR - at % DISK_SECTOR, reader->size - at);
        struct bytes bytes;
        enum status status = reader_fetch(reader, at, size, UINT64_MAX, &bytes, err);

        if (status != STATUS_OK)
            return status;
        *lost = memcmp(bytes.data, zeros, size) == 0;
        at += size;
    }
    return STATUS_OK;
}

static enum status is_torn(struct survey *survey, const struct finding *fault, bool *torn,
                           struct error *err)
{
    struct reader *reader = &survey->reader;
    struct journal_record record;

    *torn = survey->source->size == SOURCE_OPEN_ENDED;
    if (!*torn || fault->verdict == RECORD_SHORT)
        return STATUS_OK;

    /* Zeros before a later sync are damage all the same. */
    enum status status = has_lost_sector(reader, fault, torn, err);
    for (uint64_t at = fault->end; status == STATUS_OK && *torn; at += record.size) {
        status = find_record(reader, &at, &record, err);
        if (status != STATUS_OK || at >= reader->size)
            break;
        *torn = record.kind != CHANGE_SYNCED;
    }
    return status;
}

static enum status handle_fault(struct survey *survey, const struct finding *fault,
                                struct error *err)
{
    struct reader *reader = &survey->reader;
    struct journal_record record;
    bool torn = false;
    bool is_new = survey->offset != survey->damage_end;
    enum status status = is_new ? is_torn(survey, fault, &torn, err) : STATUS_OK;

    if (status == STATUS_OK && torn) {
        if (!survey->quiet)
            log_warning("%s/%s ends in an unfinished write; dropping its %" PRIu64
                        " bytes from offset %" PRIu64,
                        reader->disk->path, reader->name.text, reader->size - survey->offset,
                        survey->offset);
        survey->done = true;
        return STATUS_OK;
    }
    if (status == STATUS_OK && is_new) {
        error_set(err, STATUS_INVALID, "the record there does not verify");
        status = damage_at(survey, fault->end, err);
    }
    if (status != STATUS_OK)
        return status;

    survey->offset = MAX(survey->offset + 1, fault->end);
    status = find_record(reader, &survey->offset, &record, err);
    survey->damage_end = survey->offset;
    return status;
}

enum status survey_next(struct survey *survey, struct file_stretch *stretch, struct error *err)
{
    *stretch = (struct file_stretch){.start = survey->offset};
    while (survey->offset < survey->reader.size) {
        struct finding finding;

        if (survey->offset + RECORD_MAX_SIZE > stretch->start + READER_BUFFER_SIZE)
            return STATUS_OK;

        enum status status = examine(&survey->reader, survey->offset, &finding, err);
        if (status != STATUS_OK)
            return status;
        if (finding.verdict != RECORD_GOOD)
            return handle_fault(survey, &finding, err);
        stretch->size = (uint32_t)(survey->offset + finding.size - stretch->start);
        stretch->span = finding.end - stretch->start;
        survey->offset = finding.end;
    }
    survey->done = true;
    return STATUS_OK;
}
