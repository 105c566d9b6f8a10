/*
 * Lets a test drive the daemon's client of etcd. Its arguments are settings, as NAME=VALUE.
 *
 * Each line of input is a call: "WANTED,EXPECTED", where both are empty for a read. Each line of
 * output is the outcome, a tab, and then the value or the message.
 */
#include <stdlib.h>

#include "daemon/cluster/etcd.h"

static bool never(const struct cancel *cancel)
{
    (void)cancel;
    return false;
}

static void run(struct etcd *etcd, const char *line)
{
    static const char *const names[] = {[ETCD_SWAPPED] = "swapped",
                                        [ETCD_READ] = "read",
                                        [ETCD_NOT_DONE] = "not done",
                                        [ETCD_UNKNOWN] = "unknown"};
    const char *expected = strchr(line, ',') + 1;
    struct etcd_call call = {bytes_of(line, (size_t)(expected - 1 - line)),
                             bytes_of(expected, strcspn(expected, "\n"))};
    struct bytes value;
    struct error why;
    enum etcd_outcome outcome = etcd_run(etcd, &call, &(struct cancel){never}, &value, &why);

    printf("%s\t", names[outcome]);
    if (outcome == ETCD_READ && value.size > 0)
        fwrite(value.data, 1, value.size, stdout);
    if (outcome == ETCD_NOT_DONE || outcome == ETCD_UNKNOWN)
        printf("%s: %s", status_text(why.status), why.text);
    putchar('\n');
    fflush(stdout);
}

int main(int argc, char **argv)
{
    static struct settings settings;
    struct settings_source source = {NULL, (const char *const *)argv + 1, (size_t)argc - 1};
    struct etcd *etcd;
    struct error err;
    char *line = NULL;
    size_t capacity = 0;

    if (settings_load(&settings, &source, &err) || etcd_open(&settings, &etcd, &err)) {
        fprintf(stderr, "%s\n", err.text);
        return EXIT_FAILURE;
    }
    while (getline(&line, &capacity, stdin) > 0 && strchr(line, ','))
        run(etcd, line);
    free(line);
    etcd_close(etcd);
    return EXIT_SUCCESS;
}
