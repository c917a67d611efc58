package hawser.capture;

import com.github.shyiko.mysql.binlog.BinaryLogClient;
import io.debezium.config.CommonConnectorConfig;
import io.debezium.connector.binlog.BinlogStreamingChangeEventSource;
import io.debezium.pipeline.ChangeEventSourceCoordinator;
import io.debezium.pipeline.EventDispatcher;
import io.debezium.pipeline.signal.actions.SignalAction;
import io.debezium.pipeline.signal.actions.SignalActionProvider;
import io.debezium.pipeline.spi.Partition;
import io.debezium.snapshot.mode.NoDataSnapshotter;
import io.debezium.spi.schema.DataCollectionId;
import java.util.Map;

/**
 * The snapshot mode `no_data`, which also puts Hawser's listeners in front of Debezium's. Debezium has no hook for
 * that, so this joins two: a provider of signal actions is shown the coordinator, and a snapshot mode is asked on the same
 * thread just before the binlog is opened.
 */
public class BinlogHook extends NoDataSnapshotter implements SignalActionProvider {
    private static final ThreadLocal<ChangeEventSourceCoordinator<?, ?>> STARTING = new ThreadLocal<>();

    @Override
    public String name() {
        return "hawser";
    }

    @Override
    public <P extends Partition> Map<String, SignalAction<P>> createActions(
            EventDispatcher<P, ? extends DataCollectionId> dispatcher,
            ChangeEventSourceCoordinator<P, ?> coordinator,
            CommonConnectorConfig config) {
        STARTING.set(coordinator);
        return Map.of();
    }

    @Override
    public boolean shouldStream() {
        if (STARTING.get() != null) {
            var source = (BinlogStreamingChangeEventSource<?, ?>) STARTING.get().getStreamingSource().orElseThrow();
            STARTING.remove();
            BinaryLogClient client = source.getBinaryLogClient();
            client.registerEventListener(new UnseenWrites(client));
            client.registerEventListener(new UnreadRows());
        }
        return true;
    }
}
