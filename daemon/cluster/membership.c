#include "daemon/cluster/membership.h"

#include <stdlib.h>

#include "daemon/base/log.h"
#include "daemon/base/supervisor.h"
#include "daemon/cluster/note.h"
#include "daemon/persist/files/manifest.h"
#include "proto/base/clock.h"
#include "proto/base/text.h"

#define RETRY_NS (250 * NS_PER_MS)
#define LOG_AGAIN_NS (10 * NS_PER_S)

enum status membership_check(const struct settings *settings, struct error *err)
{
    if (settings_are_managed(settings) || settings->storage_dir[0] == '\0' ||
        !note_is_in(settings->storage_dir))
        return STATUS_OK;
    return FAIL(err, STATUS_WRONG_OWNER,
                "storage.dir %s belongs to a managed cluster, so its keys may be incomplete and "
                "out of date; set cluster.etcd, or to serve them as they are, remove the file "
                "\"" NOTE_NAME "\" there, after which the directory cannot rejoin",
                ESCAPED(settings->storage_dir));
}

bool membership_wait(struct waiting *waiting, const char *cause, uint64_t pause_ns)
{
    uint64_t now_ns = clock_now_ns();

    /* Every start waits for a moment, which is not worth a warning. */
    if (waiting->told_ns == 0)
        waiting->told_ns = now_ns;
    if (now_ns - waiting->told_ns >= NS_PER_S) {
        waiting->told_ns = now_ns;
        supervisor_progress("waiting to join the cluster: %s", cause);
        if (waiting->logged_ns == 0 || now_ns - waiting->logged_ns >= LOG_AGAIN_NS) {
            waiting->logged_ns = now_ns;
            log_warning("waiting to join the cluster: %s", cause);
        }
    }
    nanosleep(&(struct timespec){.tv_nsec = (long)pause_ns}, NULL);
    return !supervisor_wants_stop();
}

static bool signalled(const struct cancel *cancel)
{
    (void)cancel;
    return supervisor_wants_stop();
}

static enum status read_map(struct etcd *etcd, struct bytes *value, struct error *err)
{
    struct waiting waiting = {0};

    while (etcd_run(etcd, &(struct etcd_call){0}, &(struct cancel){signalled}, value, err) !=
           ETCD_READ) {
        if (err->status == STATUS_DENIED)
            return STATUS_DENIED;
        if (!membership_wait(&waiting, err->text, RETRY_NS))
            return STATUS_CANCELLED;
    }
    return STATUS_OK;
}

struct search {
    struct disk *disk;
    bool found;
};

/* A store that was never written to may join: the packaged service makes one as it is installed. */
static void look_for_changes(void *context, const char *name)
{
    struct search *search = context;
    struct disk *disk = search->disk;
    struct disk_file *file;
    struct file_id id;
    uint64_t size = UINT64_MAX;

    if (!file_name_parse(name, &id))
        return;
    if (disk->open(disk, name, DISK_READ, &file) == 0) {
        disk->size(file, &size);
        disk->close(file);
    }
    search->found |= size > FILE_HEADER_SIZE;
}

static enum status check_start(struct membership *membership, struct error *err)
{
    struct disk *disk = membership->host->disk;
    struct search search = {.disk = disk};
    struct bytes value;

    if (disk && (note_load(disk, &membership->note, err) ||
                 disk_check(disk, disk->list(disk, look_for_changes, &search), "list", "", err)))
        return err->status;

    enum status status = read_map(membership->etcd, &value, err);
    if (status != STATUS_OK)
        return status;
    return agent_check_start(&membership->host->settings->secrets, etcd_map_name(membership->etcd),
                             membership->host->settings->cluster_node, membership->note,
                             search.found, value, err);
}

static void destroy(struct membership *membership)
{
    membership->host->membership = NULL;
    if (membership->etcd)
        etcd_close(membership->etcd);
    free((void *)membership->note.data);
    free((void *)membership->last_note.data);
    free(membership);
}

static enum status membership_open(struct service_host *host, void **state, struct error *err)
{
    if (!settings_are_managed(host->settings))
        return membership_check(host->settings, err);

    struct membership *membership = calloc(1, sizeof *membership);
    if (!membership)
        return FAIL(err, STATUS_NO_MEMORY, "no memory to join the cluster; free some");
    membership->host = host;

    enum status status = etcd_open(host->settings, &membership->etcd, err);
    if (status == STATUS_OK)
        status = check_start(membership, err);
    if (status != STATUS_OK) {
        destroy(membership);
        return status;
    }
    *state = host->membership = membership;
    return STATUS_OK;
}

static enum status membership_close(void *state, struct error *err)
{
    struct membership *membership = state;
    struct service_host *host = membership->host;

    /* The data is safe without the note, so the stop has not failed. */
    if (host->saved && membership->last_note.size > 0 &&
        note_store(host->disk, membership->last_note, err) != STATUS_OK)
        log_warning("%s. The next start will trust this node's copies as after a crash", err->text);
    destroy(membership);
    return STATUS_OK;
}

/* What a salvage keeps may lack changes, however cleanly the last run ended. */
static enum status membership_salvage(struct service_host *host, struct error *err)
{
    struct bytes stored = {0};
    struct bytes lowered = {0};
    struct note note;

    if (!note_is_in(host->settings->storage_dir))
        return STATUS_OK;

    enum status status = note_load(host->disk, &stored, err);
    if (status == STATUS_OK)
        status = note_decode(stored, &note, err);
    if (status == STATUS_OK && note.standing < COPY_PARTIAL) {
        note.standing = COPY_PARTIAL;
        lowered = note_encode(&note);
        status = lowered.data ? note_store(host->disk, lowered, err)
                              : FAIL(err, STATUS_NO_MEMORY, "no memory for the note; free some");
        if (status == STATUS_OK)
            log_info("the cluster will trust this node's copies as after a crash");
    }
    free((void *)lowered.data);
    free((void *)stored.data);
    return status;
}

const struct service membership_service = {
    .open = membership_open,
    .close = membership_close,
    .salvage = membership_salvage,
};
