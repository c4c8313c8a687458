/* A kernel module for the vm rig's guest: a PCI driver called "nvidia" that makes whatever is bound
 * to it look like an H100 in sysfs and procfs. Each such function gains three files:
 *
 *   xid       Write "79 GPU has fallen off the bus." and the kernel logs that Xid for this card.
 *   recovers  Write 1 and the card recovers from PCIe errors. Until then it answers as a driver with
 *             no error handler does.
 *   resets    How often the PCI core has reset the function in this boot.
 */
#include <linux/module.h>
#include <linux/pci.h>
#include <linux/proc_fs.h>
#include <linux/seq_file.h>
#include <linux/slab.h>

#define VERSION "570.86.15"

struct card {
	struct proc_dir_entry *folder;
	bool recovers;
	unsigned int resets;
};

static struct proc_dir_entry *driver_folder, *cards_folder;

static ssize_t xid_store(struct device *dev, struct device_attribute *attribute, const char *input,
			 size_t length)
{
	struct pci_dev *function = to_pci_dev(dev);
	unsigned int xid;
	int text;

	if (sscanf(input, "%u %n", &xid, &text) != 1)
		return -EINVAL;
	pr_warn("NVRM: Xid (PCI:%04x:%02x:%02x): %u, pid=%d, name=%s, %.*s\n",
		pci_domain_nr(function->bus), function->bus->number, PCI_SLOT(function->devfn), xid,
		task_pid_nr(current), current->comm, (int)strcspn(input + text, "\n"), input + text);
	return length;
}
static DEVICE_ATTR_WO(xid);

static ssize_t recovers_store(struct device *dev, struct device_attribute *attribute,
			      const char *input, size_t length)
{
	struct card *card = dev_get_drvdata(dev);

	return kstrtobool(input, &card->recovers) ? -EINVAL : length;
}
static DEVICE_ATTR_WO(recovers);

static ssize_t resets_show(struct device *dev, struct device_attribute *attribute, char *output)
{
	struct card *card = dev_get_drvdata(dev);

	return snprintf(output, PAGE_SIZE, "%u\n", card->resets);
}
static DEVICE_ATTR_RO(resets);

static struct attribute *card_attrs[] = { &dev_attr_xid.attr, &dev_attr_recovers.attr,
					  &dev_attr_resets.attr, NULL };
ATTRIBUTE_GROUPS(card);

/* The bus number serves as the minor and the UUID, so both outlast a reboot. */
static int show_card(struct seq_file *file, void *position)
{
	struct pci_dev *function = file->private;

	seq_puts(file, "Model: \t\t NVIDIA H100 PCIe\n");
	seq_printf(file, "GPU UUID: \t GPU-%08x-1111-2222-3333-444444444444\n", function->bus->number);
	seq_printf(file, "Bus Location: \t %s\n", pci_name(function));
	seq_printf(file, "Device Minor: \t %u\n", function->bus->number);
	return 0;
}

static int show_version(struct seq_file *file, void *position)
{
	seq_puts(file, "NVRM version: NVIDIA UNIX x86_64 Kernel Module  " VERSION "  devagent's rig\n");
	return 0;
}

static int add_card(struct pci_dev *function, const struct pci_device_id *id)
{
	int error = pcim_enable_device(function);
	struct card *card;

	if (error)
		return error;
	card = kzalloc(sizeof(*card), GFP_KERNEL);
	if (!card)
		return -ENOMEM;

	/* Sysfs shows these fields. The config space keeps QEMU's ids. */
	function->vendor = PCI_VENDOR_ID_NVIDIA;
	function->device = 0x2331;
	function->class = PCI_CLASS_DISPLAY_3D << 8;

	/* The kernel turns the reports on only for the functions that it finds at boot. */
	pcie_capability_set_word(function, PCI_EXP_DEVCTL, PCI_EXP_DEVCTL_NFERE | PCI_EXP_DEVCTL_FERE);
	pci_save_state(function);
	pci_set_drvdata(function, card);
	card->folder = proc_mkdir(pci_name(function), cards_folder);
	proc_create_single_data("information", 0444, card->folder, show_card, function);
	return 0;
}

static void remove_card(struct pci_dev *function)
{
	struct card *card = pci_get_drvdata(function);

	proc_remove(card->folder);
	kfree(card);
}

static pci_ers_result_t vote_on_error(struct pci_dev *function, pci_channel_state_t channel)
{
	struct card *card = pci_get_drvdata(function);

	return card->recovers ? PCI_ERS_RESULT_CAN_RECOVER : PCI_ERS_RESULT_NO_AER_DRIVER;
}

/* The reset of the link has wiped the config space, and restoring it uses up the saved copy. */
static void finish_recovery(struct pci_dev *function)
{
	pci_restore_state(function);
	pci_save_state(function);
}

static void count_reset(struct pci_dev *function)
{
	struct card *card = pci_get_drvdata(function);

	card->resets++;
}

static const struct pci_error_handlers recovery = {
	.error_detected = vote_on_error,
	.resume = finish_recovery,
	.reset_done = count_reset,
};

/* It has no ids of its own, so it takes only a function whose driver_override names it. */
static struct pci_driver gpu_driver = {
	.name = "nvidia",
	.probe = add_card,
	.remove = remove_card,
	.err_handler = &recovery,
	.dev_groups = card_groups,
};

/* There is no way to unload it, since the guest is thrown away. */
static int __init load(void)
{
	driver_folder = proc_mkdir("driver/nvidia", NULL);
	cards_folder = proc_mkdir("gpus", driver_folder);
	proc_create_single("version", 0444, driver_folder, show_version);
	return pci_register_driver(&gpu_driver);
}
module_init(load);

MODULE_DESCRIPTION("A stand-in GPU for devagent's tests");
MODULE_LICENSE("Apache-2.0");
MODULE_VERSION(VERSION);
