/* The doctor's checks. Each prints its findings as it goes, and none changes anything. */
#pragma once

#include "kvd.h"
#include "proto/auth/secret.h"
#include "proto/link/address.h"
#include "proto/link/verbs/device.h"
#include "proto/memory/gpu.h"
#include "proto/memory/pcie.h"

enum verdict { VERDICT_OK, VERDICT_NOTE, VERDICT_WARNING, VERDICT_FAILURE };

struct doctor {
    const char *address_text;
    struct address address;
    bool address_given; /* else it is the default, where no kvd need run yet */
    kvd_options options;

    /* What earlier checks have found, for later ones. */
    struct secret secret;
    bool has_rdma_device;
    bool has_usable_port;
    size_t port_count;
    struct port_report ports[DEVICE_MAX_PORTS];
    bool cluster_has_tcp;
    bool cluster_has_rdma;
    unsigned warnings;
    unsigned failures;
};

/* Prints a finding. Unless all is well, what follows the first "; " is shown as the remedy. */
void finding(struct doctor *doctor, enum verdict verdict, const char *topic, const char *format,
             ...) __attribute__((format(printf, 4, 5)));

/* The text of a small file, such as one in /sys. False if it cannot be read. */
bool doctor_read_file(const char *path, char *text, size_t capacity);

/* How grave it is that RDMA does not work, given the address and what the host has. */
enum verdict doctor_rdma_gravity(const struct doctor *doctor);

void doctor_check_rdma(struct doctor *doctor);
void doctor_check_memlock(struct doctor *doctor);
void doctor_check_huge_pages(struct doctor *doctor);
void doctor_check_gpus(struct doctor *doctor);
void doctor_check_gpu_nics(struct doctor *doctor, struct gpu *gpu, const char *pci_address);

/* After a false from either of these, no round trip can succeed. */
bool doctor_check_secret(struct doctor *doctor);
bool doctor_check_registry(struct doctor *doctor);

void doctor_check_links(struct doctor *doctor);

/* etcd, the links between a managed cluster's nodes, and its copies. */
struct members_view;
void doctor_check_managed(struct doctor *doctor, const struct members_view *view);
