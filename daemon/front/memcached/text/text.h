/* memcached's text protocol, with its meta commands. */
#pragma once

#include "daemon/front/engine/protocol.h"

extern const struct front_protocol mc_text_protocol;
