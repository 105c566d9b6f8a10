#include "daemon/settings/managed.h"

#include <unistd.h>

#include "daemon/settings/table.h"
#include "proto/base/text.h"

/* Someone who sets cluster.replicas alone would believe that the keys have copies. */
static enum status refuse_unused(const struct settings *settings, struct error *err)
{
    char text[SETTING_TEXT_SIZE];

    for (enum setting_id id = SETTING_cluster_etcd_ca; id <= SETTING_cluster_zone; id++) {
        const struct setting *row = &setting_table[id];

        if (strcmp(setting_format(settings, row, text), row->initial) != 0) {
            error_set(err, STATUS_INVALID,
                      "only a managed cluster has this; set cluster.etcd, or remove it");
            return setting_blame(settings, id, err);
        }
    }
    return STATUS_OK;
}

static enum status check_membership(const struct settings *settings, struct error *err)
{
    if (settings->cluster_members.count > 1)
        return REFUSE(settings, cluster_members, err,
                      "a managed cluster's nodes join by starting; remove this or cluster.etcd");
    if (settings->listen.count == 0)
        return REFUSE(settings, cluster_etcd, err,
                      "the other members must be able to reach this node; set listen");
    if (settings->cluster_min_copies > (int32_t)settings->cluster_replicas)
        return REFUSE(settings, cluster_min_copies, err,
                      "no write could have %d copies with cluster.replicas = %u; lower this, or "
                      "raise that",
                      settings->cluster_min_copies, settings->cluster_replicas);
    return STATUS_OK;
}

static enum status check_tls_file(const struct settings *settings, enum setting_id id,
                                  const char *path, struct error *err)
{
    const struct urls *urls = &settings->cluster_etcd;
    char url[URL_TEXT_SIZE];

    if (path[0] == '\0')
        return STATUS_OK;
    for (uint32_t i = 0; i < urls->count; i++) {
        if (!urls->items[i].tls) {
            error_set(err, STATUS_INVALID, "%s has no TLS; write https:// in cluster.etcd",
                      url_format(url, &urls->items[i]));
            return setting_blame(settings, id, err);
        }
    }
    if (access(path, R_OK) == 0)
        return STATUS_OK;
    error_set(err, STATUS_INVALID, "cannot read %s: %m; check its path and permissions",
              ESCAPED(path));
    return setting_blame(settings, id, err);
}

static enum status check_tls(const struct settings *settings, struct error *err)
{
    if (settings->cluster_etcd_cert[0] && !settings->cluster_etcd_key[0])
        return REFUSE(settings, cluster_etcd_cert, err, "it needs its key; set cluster.etcd_key");
    if (settings->cluster_etcd_key[0] && !settings->cluster_etcd_cert[0])
        return REFUSE(settings, cluster_etcd_key, err,
                      "it needs its certificate; set cluster.etcd_cert");
    if (check_tls_file(settings, SETTING_cluster_etcd_ca, settings->cluster_etcd_ca, err) ||
        check_tls_file(settings, SETTING_cluster_etcd_cert, settings->cluster_etcd_cert, err) ||
        check_tls_file(settings, SETTING_cluster_etcd_key, settings->cluster_etcd_key, err))
        return err->status;
    return STATUS_OK;
}

static enum status read_password(struct settings *settings, struct error *err)
{
    const char *path = settings->cluster_etcd_password_file;
    char *password = settings->etcd_password;

    if (settings->cluster_etcd_user[0] && !path[0])
        return REFUSE(settings, cluster_etcd_user, err,
                      "it needs its password; set cluster.etcd_password_file");
    if (!path[0])
        return STATUS_OK;
    if (!settings->cluster_etcd_user[0])
        return REFUSE(settings, cluster_etcd_password_file, err,
                      "it needs its user; set cluster.etcd_user");

    FILE *file = fopen(path, "re");
    if (!file)
        return REFUSE(settings, cluster_etcd_password_file, err,
                      "cannot read %s: %m; check its path and permissions", ESCAPED(path));
    if (!fgets(password, SETTING_PASSWORD_SIZE, file))
        password[0] = '\0';
    fclose(file);

    size_t length = strcspn(password, "\r\n");
    password[length] = '\0';
    if (length == 0 || length == SETTING_PASSWORD_SIZE - 1)
        return REFUSE(settings, cluster_etcd_password_file, err,
                      "%s holds no password; put one of 1 to %d bytes on its first line",
                      ESCAPED(path), SETTING_PASSWORD_SIZE - 2);
    return STATUS_OK;
}

enum status managed_finish(struct settings *settings, struct error *err)
{
    if (!settings_are_managed(settings))
        return refuse_unused(settings, err);
    if (check_membership(settings, err) || check_tls(settings, err))
        return err->status;
    return read_password(settings, err);
}
