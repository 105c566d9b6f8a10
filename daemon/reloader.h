/* Reads the settings again at a SIGHUP, and gives the server those that may change. */
#pragma once

#include "daemon/serve/server.h"
#include "daemon/settings/settings.h"

/* Set the first two fields. The others are here only because they are too large for a stack. */
struct reloader {
    const struct settings_source *source;
    struct settings in_force; /* as at the start, but for what reloads have changed */
    struct settings reloaded; /* as the source has them now */
    struct settings next;     /* what would be in force after the reload */
};

/* The main thread calls this. It logs each change. After a failure, nothing has changed. */
enum status reloader_run(struct reloader *reloader, struct server *server, struct error *err);
