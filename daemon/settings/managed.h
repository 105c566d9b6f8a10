/* The rules between the settings of a managed cluster. */
#pragma once

#include "daemon/settings/settings.h"

/* A step of settings_finish(), once the members are known. It also reads etcd's password. */
enum status managed_finish(struct settings *settings, struct error *err);
