// The cluster's barrier, of ptx/mbarrier.cuh.
#include "tests/emulator/instructions/common.hpp"

namespace nmgen::emulator::instructions {

void arrive_at_cluster(Site site) {
  Thread& thread = enter_from_sm90("arrive_at_cluster", site);
  if (thread.cluster_arrivals++ != thread.cluster_waits) fault("the thread has not waited since it last arrived");
  ++thread.cluster().arrived_threads;
  thread.cluster().end_phase_if_all_arrived();
}

void wait_for_cluster(Site site) {
  Thread& thread = enter_from_sm90("wait_for_cluster", site);
  if (++thread.cluster_waits != thread.cluster_arrivals) fault("the thread has not arrived");
  thread.wait_until([&] { return thread.cluster().phase >= thread.cluster_waits; });
  thread.own_block().peers_have_started = true;
}

}  // namespace nmgen::emulator::instructions
