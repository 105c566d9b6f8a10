/* What kvd --check can tell about storage.dir, while another kvd may be using it. */
#pragma once

#include "daemon/settings/settings.h"

/*
 * Fails if a start with these settings would refuse the directory's manifest. It locks, creates and
 * changes nothing. STATUS_DENIED means that this user may not read it, so nothing is known.
 */
enum status persist_check(const struct settings *settings, struct error *err);
