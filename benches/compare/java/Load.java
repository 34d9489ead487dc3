import java.util.ArrayList;
import java.util.List;
import java.util.SplittableRandom;
import org.apache.iotdb.session.Session;
import org.apache.tsfile.enums.TSDataType;
import org.apache.tsfile.write.record.Tablet;
import org.apache.tsfile.write.schema.IMeasurementSchema;
import org.apache.tsfile.write.schema.MeasurementSchema;

/** Inserts TABLETS tablets from the time FIRST on at PORT, and prints the nanoseconds that this took. */
public final class Load {
  private static final int DEVICES = 100;
  private static final int ROWS = 100;
  private static final int MEASUREMENTS = 10;

  public static void main(String[] arguments) throws Exception {
    int port = Integer.parseInt(arguments[0]);
    int tablets = Integer.parseInt(arguments[1]);
    long first = 1_767_225_600_000L + Long.parseLong(arguments[2]);
    List<IMeasurementSchema> schemas = new ArrayList<>();
    Object[] columns = new Object[MEASUREMENTS];
    for (int column = 0; column < MEASUREMENTS; column++) {
      schemas.add(new MeasurementSchema("s" + column, TSDataType.DOUBLE));
      columns[column] = new SplittableRandom(column).ints(ROWS, 0, 65536).mapToDouble(n -> n / 100.0).toArray();
    }
    Session session = new Session.Builder().host("127.0.0.1").port(port).enableAutoFetch(false).build();
    session.open();
    long[] times = new long[ROWS];
    long start = System.nanoTime();
    for (int tablet = 0; tablet < tablets; tablet++) {
      for (int row = 0; row < ROWS; row++) {
        times[row] = first + tablet / DEVICES * ROWS + row;
      }
      session.insertTablet(new Tablet("root.plant.d" + tablet % DEVICES, schemas, times, columns, null, ROWS), true);
    }
    System.out.println(System.nanoTime() - start);
    // The caller reckons the start from this moment.
    Runtime.getRuntime().halt(0);
  }
}
