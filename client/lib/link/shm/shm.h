/* The client's end of the shared-memory link. link.h has the rules. */
#pragma once

#include "client/lib/link/link.h"

enum status shm_dial(const char *path, const struct dial *dial, struct link **link,
                     struct error *err);
