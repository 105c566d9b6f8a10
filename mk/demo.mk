# A warning from a compiler newer than ours must not spoil a first look.

.PHONY: demo demo-rdma demo-cluster
demo: ## Install what is missing, build, and show kvd at work over shared memory
	@$(DEPS) build install
	@$(MAKE) $(SUBMAKE_FLAGS) all
	@tools/demo $(BUILD)/bin

demo-rdma: ## The same over Soft-RoCE, between two emulated guests
	@$(DEPS) build install guests
	@$(MAKE) $(SUBMAKE_FLAGS) all
	@tools/demo $(BUILD)/bin --rdma

demo-cluster: ## Show a failover: etcd and three nodes on this host, and one killed under load
	@$(DEPS) build cluster
	@$(MAKE) $(SUBMAKE_FLAGS) all
	@tools/demo $(BUILD)/bin --cluster
