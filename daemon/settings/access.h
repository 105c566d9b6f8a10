/* The settings that say who may connect: secrets, users and TLS. */
#pragma once

#include "daemon/settings/settings.h"

/* A step of settings_finish(): reads the secrets and the users, and checks them. */
enum status access_finish(struct settings *settings, struct error *err);
