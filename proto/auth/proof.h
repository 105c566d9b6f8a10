/* The handshake's proofs. Each covers both ends' nonces, so that none serves twice. */
#pragma once

#include "proto/auth/secret.h"
#include "proto/wire/control.h"

enum prover { PROVER_CLIENT, PROVER_SERVER };

enum { PROOF_BINDING_SIZE = 32 };

/* All that a proof vouches for. */
struct transcript {
    struct hello hello;
    struct challenge challenge;
    char user[WIRE_NAME_SIZE]; /* or "" for the administrator */
    /* Inside TLS: a value that only the two ends of this very channel share. */
    bool is_bound;
    uint8_t binding[PROOF_BINDING_SIZE];
};

/* Without a secret, the proof says so. */
struct proof proof_make(const struct secret *secret, enum prover prover,
                        const struct transcript *transcript);

/* Which of the two secrets has made the proof, or NULL. */
const struct secret *proof_check(const struct proof *proof, const struct secret_pair *secrets,
                                 enum prover prover, const struct transcript *transcript);
