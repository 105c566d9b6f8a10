/* The server's side of the handshake. It decides what to answer, and sends nothing itself. */
#pragma once

#include "daemon/serve/session.h"
#include "proto/link/tls.h"

/* For a link whose TLS has shaken hands, before the HELLO. */
enum status greeting_bind(struct session *session, struct tls *tls, struct error *err);

/* Each fills in *answer, or fails with the refusal that the client is to read. */
enum status greeting_challenge(struct session *session, const struct hello *hello,
                               struct control *answer, struct error *err);
enum status greeting_welcome(struct session *session, const struct control *claim,
                             struct control *answer, struct error *err);
