/* What a managed cluster's nodes say of etcd and of each other. The doctor never asks etcd. */
#include "client/kvctl/doctor/doctor.h"
#include "client/kvctl/members.h"

struct seen {
    struct doctor *doctor;
    unsigned risks; /* a bit for each */
};

static void take_risk(void *context, enum risk risk, const char *text)
{
    static const struct {
        const char *topic;
        enum verdict verdict;
    } rows[] = {[RISK_NO_PRIMARY] = {"slots", VERDICT_FAILURE},
                [RISK_FEW_COPIES] = {"slots", VERDICT_WARNING},
                [RISK_ETCD] = {"etcd", VERDICT_FAILURE},
                [RISK_LINKS] = {"node links", VERDICT_FAILURE},
                [RISK_FEW_MEMBERS] = {"slots", VERDICT_WARNING}};
    struct seen *seen = context;

    seen->risks |= 1U << risk;
    finding(seen->doctor, rows[risk].verdict, rows[risk].topic, "%s", text);
}

/* The handle may have reached a member by its own address, and so has not tried the map's. */
static void check_advertised(struct doctor *doctor, const struct member *member)
{
    kvd_client *client;

    if (kvd_connect(member->advertised, &doctor->options, &client) == KVD_OK)
        finding(doctor, VERDICT_OK, "advertise", "%s answers at %s", member->node.name,
                member->advertised);
    else
        finding(doctor, VERDICT_WARNING, "advertise",
                "%s tells others to use %s, which fails from here: %s", member->node.name,
                member->advertised, kvd_last_error());
    kvd_close(client);
}

void doctor_check_managed(struct doctor *doctor, const struct members_view *view)
{
    struct seen seen = {doctor, 0};

    members_visit_risks(view, take_risk, &seen);
    if (view->up == 0)
        return;
    if (!(seen.risks & 1U << RISK_ETCD))
        finding(doctor, VERDICT_OK, "etcd", "it answers every member that is up");
    if (!(seen.risks & 1U << RISK_LINKS) && view->up > 1)
        finding(doctor, VERDICT_OK, "node links", "the %zu members that are up hear each other",
                view->up);
    for (const struct member *at = view->members; at < view->members + view->count; at++)
        if (at->node.status == KVD_OK)
            check_advertised(doctor, at);
}
