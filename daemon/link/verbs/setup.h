/* Makes the queue pairs that a welcomed client asks for. */
#pragma once

#include "daemon/serve/session.h"

/* A session_link's on_control. */
enum status setup_take_message(struct session *session, struct bytes bytes, struct error *err);
