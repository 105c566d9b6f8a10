#include "daemon/link/tcp/door.h"

#include <openssl/ssl.h>
#include <openssl/x509.h>

/* TLS 1.3 wants a certificate, though no client looks at it: see tls.h. */
static bool certify(SSL_CTX *context, X509 *certificate, EVP_PKEY *key)
{
    X509_NAME *name = X509_get_subject_name(certificate);

    return X509_NAME_add_entry_by_txt(name, "CN", MBSTRING_ASC, (const uint8_t *)"kvd", -1, -1,
                                      0) &&
           X509_set_issuer_name(certificate, name) &&
           X509_gmtime_adj(X509_getm_notBefore(certificate), 0) &&
           ASN1_TIME_set_string(X509_getm_notAfter(certificate), "99991231235959Z") &&
           X509_set_pubkey(certificate, key) && X509_sign(certificate, key, EVP_sha256()) &&
           SSL_CTX_use_certificate(context, certificate) && SSL_CTX_use_PrivateKey(context, key);
}

static enum status make_key(SSL_CTX *context, struct error *err)
{
    EVP_PKEY *key = EVP_EC_gen("P-256");
    X509 *certificate = X509_new();
    bool made = key && certificate && certify(context, certificate, key);

    X509_free(certificate);
    EVP_PKEY_free(key);
    return made ? STATUS_OK : tls_failure(STATUS_SYSTEM, "cannot make a key for TLS", err);
}

enum status tls_door_open(struct tls_door *door, struct error *err)
{
    if (tls_open_context(true, &door->context, err) != STATUS_OK)
        return err->status;
    if (make_key(door->context, err) == STATUS_OK && loop_open(&door->loop, err) == STATUS_OK)
        return STATUS_OK;
    SSL_CTX_free(door->context);
    door->context = NULL;
    return err->status;
}

void tls_door_close(struct tls_door *door)
{
    loop_close(&door->loop);
    SSL_CTX_free(door->context);
}

static void take_step(struct offload *offload)
{
    struct tls_arrival *arrival = CONTAINER_OF(offload, struct tls_arrival, offload);
    struct error *outcome = &arrival->outcome;

    if (!arrival->is_unwanted &&
        (arrival->tls ||
         tls_open_server(arrival->door->context, arrival->fd, &arrival->tls, outcome) == STATUS_OK))
        outcome->status = tls_shake_hands(arrival->tls, outcome);
}

void tls_arrival_step(struct tls_arrival *arrival, struct loop *home,
                      void (*done)(struct offload *offload))
{
    offload_start(&arrival->offload, home, &arrival->door->loop, take_step, done);
}
