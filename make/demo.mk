.PHONY: demo

demo: ## Train on Fashion-MNIST, kill a worker, and get the same bits
	@scripts/packages.sh demo
	@$(MAKE) --question --no-print-directory all || echo "Building in $(BUILD)/"
	@$(MAKE) $(REMAKE) --silent all
	@$(BUILD)/bin/reknit drill config/drills/long/demo.yaml
